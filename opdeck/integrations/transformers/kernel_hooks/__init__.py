"""Serves the hooks that transformers leaves for the `kernels` package.

That package sets one `forward` for every class with a hook's name, and transformers sets it again
at each `train()`. So opdeck's decides at each call: it describes the call by constants, tries a
probe that is built from those alone, and caches the result under a `Guard`.
"""
