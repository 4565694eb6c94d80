"""Launch plans and ahead-of-time compilation for GPUs."""
