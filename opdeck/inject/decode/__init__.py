"""Decoding on graphs: the KV cache, the step and the loop."""
