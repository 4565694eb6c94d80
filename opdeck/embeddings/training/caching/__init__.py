"""Trainable tables in host memory, with a cache of their rows on the device."""
