"""The process group of one model, and what its ranks exchange."""
