"""Embedding tables for recommendation models. `opdeck.nn` has their public names.

`serving/` has the quantized tables for inference, `training/` the float tables with a fused
optimizer, and `files/` their state dicts, their files and the conversion from FBGEMM.
"""
