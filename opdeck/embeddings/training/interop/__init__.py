"""Patches of torch for trainable tables. A call that involves no table passes through.

`opdeck/integrations/patches.py` lists their targets. `stock` is always the original function.
"""
