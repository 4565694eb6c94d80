"""Chooses a model's weights to quantize, and quantizes them."""
