"""Loads a checkpoint through `from_pretrained`.

Every checkpoint takes this path, so transformers' renamings, conversions, ties and device maps
apply to all of them. opdeck's quantizer delegates to a `Loader`: `FromFloat` quantizes layers as
they arrive, and `FromQuantized` assembles each weight from its stored tensors. The stored names go
through the same renamings beforehand (inventory.py), so that a missing or extra tensor is rejected
before memory is allocated.
"""
