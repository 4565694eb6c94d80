"""Fused blocks, norms and attention, which take a module's calls where they give the same."""
