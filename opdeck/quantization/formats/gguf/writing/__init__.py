"""Turns weights and tokenizers into the contents of a GGUF file."""
