"""Quantized tables for inference.

They keep FBGEMM's row format. Each row carries its own scale and bias, so a lookup reads one
contiguous run of memory, and FBGEMM's tables convert without being quantized again. Tables of any
precision share one buffer of bytes, which can be memory-mapped from a file.
"""
