"""Makes Accelerate work with tensor-parallel models, and with layers whose class has changed.

The patches are installed once a model is sharded, so the `Accelerator` may be created before or
after it. If a release of Accelerate lacks a patched method, only its use with such a model raises.
"""
