"""Stands for a vendor's torch extension: it starts torch's TorchScript lazy device.

torch's fallback for that device leaves a list of results on the CPU, so three kernels are added.
"""

from itertools import accumulate, pairwise

import torch
import torch._lazy.ts_backend


def unbind(x, dim=0):
    return [torch.select_copy(x, dim, index) for index in range(x.shape[dim])]


def split_with_sizes(x, sizes, dim=0):
    return [torch.slice_copy(x, dim, *run) for run in pairwise(accumulate(sizes, initial=0))]


def split(x, size, dim=0):
    return [torch.slice_copy(x, dim, at, at + size) for at in range(0, max(x.shape[dim], 1), size)]


torch._lazy.ts_backend.init()
aten = torch.library.Library("aten", "IMPL")
aten.impl("unbind_copy.int", unbind, "Lazy")
aten.impl("split_with_sizes_copy", split_with_sizes, "Lazy")
aten.impl("split_copy.Tensor", split, "Lazy")
