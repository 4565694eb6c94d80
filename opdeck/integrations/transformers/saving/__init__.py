"""Saves a model as a folder, through transformers' `save_pretrained`, or as a GGUF file."""
