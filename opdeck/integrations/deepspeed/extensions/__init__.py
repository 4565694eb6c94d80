"""DeepSpeed's compiled extensions, on opdeck's kernels."""
