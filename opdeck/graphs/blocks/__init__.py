"""Compiles a transformer block's own code to a fused program for any batch size and length.

A prompt has new shapes at each call, so no graph can hold it. Instead, a copy of the block is
recorded on two shapes (`recording`), and the steps go through the same passes as a graph's. They
are then written out as Python, with each size fitted to the batch size and the number of tokens
(`source`). The program must match the block's own code on two further shapes (`program`). It then
serves every layer of the same structure.

If a branch, loop or slice depends on a size that varies (`size_tracer`), the block runs its own
code.
"""
