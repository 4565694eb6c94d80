"""Serves the hooks that transformers leaves for the `kernels` package."""
