"""Megatron-LM's differentiable collectives. Each one's backward is its conjugate."""
