"""GGUF files, llama.cpp's format.

Everything is declared once, for both reading and writing. A block type is a map of bits, which the
`repack` op applies in either direction (blocks.py). An `Architecture` lists the parts of its
settings (settings/) and the rules for its tensors (stored.py), each of which can be inverted. To
add an architecture, set the `gguf` field of its family in `inject/families/`.

Every metadata key is read through a `Keys` object, so that one which nothing has read can be
rejected. `general.*`, `quantize.*` and publishers' own keys are ignored.
"""
