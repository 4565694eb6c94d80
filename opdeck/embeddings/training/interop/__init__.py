"""Fits trainable tables to torch's other training tools."""
