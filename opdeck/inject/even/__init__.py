"""Stands in for those of torch's CPU operators whose last bits depend on the rest of a batch."""
