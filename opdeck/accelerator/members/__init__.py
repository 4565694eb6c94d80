"""The members of `Accelerator`, grouped by subject.

A member that `torch.cuda` also has declares both `device_index` and `device`. Its signature is then
accurate, and opdeck's own backends need no wrapper from `overrides.py`.
"""
