"""Loads a checkpoint through `from_pretrained`."""
