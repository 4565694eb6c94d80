"""Batch invariance: replaces the CPU operators whose last bits depend on the rest of a batch."""
