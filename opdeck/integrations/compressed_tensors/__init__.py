"""Puts models that compressed-tensors runs on opdeck's kernels."""
