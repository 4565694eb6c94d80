"""Reads what earlier releases stored, and nothing else.

Files, state dicts and pickles that a release wrote keep loading. Each format has a version, and
`tests/stored/` holds fixtures from each release. Releases are named by their commits here.

A new pickle names only public classes and holds plain data. Fused blocks, graphs and
tensor-parallel hooks are rebuilt on loading, so they can change without a migration. Earlier
releases' pickles name private modules that no longer exist. An import finder (old_modules.py)
resolves those names through table.py, to the current object or to a converter in pickles/. To
finish the transformers model or the optimizer around converted layers, loading such a pickle
patches their `__setstate__`. The pickle of a user's subclass names no class of ours, so the base
class passes a state that has no version to one of the `*_pickles.py` modules.
"""
