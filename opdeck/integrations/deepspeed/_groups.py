"""DeepSpeed's groups, which divide a whole tensor evenly, as rows for opdeck's kernels."""

import torch
from torch import Tensor

from opdeck.ops import quantizer  # noqa: F401 (defines the operators)

operators = torch.ops.opdeck


def as_groups(values: Tensor, groups: int) -> Tensor:
    if values.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"values must be float32, bfloat16 or float16, not {values.dtype}")
    if not 1 <= groups <= values.numel() or values.numel() % groups:
        raise ValueError(f"{values.numel()} values do not make {groups} equal groups")
    return values.detach().reshape(groups, -1)
