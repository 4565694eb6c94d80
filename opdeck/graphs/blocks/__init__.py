"""Turns a block's own code into a fused program for any number of sequences and tokens.

A prompt has new shapes at each call, so no graph can hold it. A program is Python that is written
from the block's recorded steps, after the passes. It serves every layer of the same structure.
"""
