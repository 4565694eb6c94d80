"""DeepSpeed's kernel injection, on opdeck's kernels."""
