"""Converts between a GGUF file's metadata and a transformers configuration.

Each class here handles a few keys, and an `Architecture` lists the ones that it needs. Defaults are
llama.cpp's. transformers' own GGUF reader is not used, since it drops RoPE scaling and head sizes,
which silently gives a wrong model.
"""
