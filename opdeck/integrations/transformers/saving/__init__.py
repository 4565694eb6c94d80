"""Saves a model through `save_pretrained`."""
