"""What loading and saving share: the files of a model's folder, and how they are replaced.

A folder that opdeck saves is a transformers folder in compressed-tensors' layout (see
quantization/formats/compressed_tensors.py), so that it also opens without opdeck. opdeck adds its
notes to `config.json` (notes.py), and a checksum and ids to each file of weights (checksums.py).
"""
