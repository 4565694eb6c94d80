"""Compiles native kernels, and keeps them in a cache."""
