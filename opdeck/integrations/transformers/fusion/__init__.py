"""Faster forward passes for transformers' blocks, each checked against the block's own code."""
