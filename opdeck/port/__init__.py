"""Finds the CUDA-only code in Python files, and rewrites what is safe to rewrite. Needs LibCST.

`rules.py` is the table of replacements. Three finders (`torch_names`, `tensors` and `strings`) read
a file through LibCST's scopes, and give each `Use` a replacement or a reason to stay unchanged.

CUDA checks, such as `torch.cuda.is_available()`, are the hard part, because their replacements are
true on a CPU. `guards.py` follows a check to the branches that it selects, `branches.py` says which
devices can run those, and `conditions.py` writes the new check to match. A check that stays
unchanged keeps its branch unchanged, and also the file's other checks that place tensors, so that a
model and its inputs never end up on different devices.

New code calls `get_accelerator()` where it is used, so that importing the file chooses no device.
A file is analysed again after each rewrite, until nothing changes.
"""
