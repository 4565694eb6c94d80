"""DeepSpeed's groups, which divide a whole tensor evenly, as rows for opdeck's kernels."""

from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES


def as_groups(values: Tensor, groups: int) -> Tensor:
    if values.dtype not in FLOAT_TYPES:
        raise TypeError(f"values must be float32, bfloat16 or float16, not {values.dtype}")
    if not 1 <= groups <= values.numel() or values.numel() % groups:
        raise ValueError(f"{values.numel()} values do not make {groups} equal groups")
    return values.detach().reshape(groups, -1)
