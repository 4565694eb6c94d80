"""Finds the CUDA-only code in Python files, and rewrites what is safe to. Needs LibCST."""
