"""The operator's checks in Python, for every kernel but the C++ one, which has the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._builder import MEAN, NONE, SUM
from ._layout import BITS, MAX_WIDTH, NO_REMAPPING, SLACK_BYTES, Feature

OUTPUT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_INDEX_TYPES = (torch.int32, torch.int64)
PRUNED, BAD = -1, -2


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(f"opdeck: {message}")


def output_shape(
    weights: Tensor,
    layout: Tensor,
    remapping: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    status: Tensor | None,
    pooling: int,
    width: int,
    max_width: int,
    dtype: torch.dtype,
) -> tuple[int, int]:
    """Checks all that can be checked without reading a tensor."""
    device = weights.device
    _check_tensor("weights", weights, device, (torch.uint8,))
    _check_tensor("layout", layout, device, (torch.int64,), dims=2)
    _check_tensor("remapping", remapping, device, (torch.int32,))
    _check_tensor("status", status, device, (torch.int64,))
    for name, tensor in (("weights", weights), ("remapping", remapping), ("status", status)):
        _require(tensor is None or tensor.is_contiguous(), f"{name} must be contiguous")
    features = layout.shape[0]
    _require(features > 0 and layout.shape[1] == len(Feature._fields), "layout must be [F, 8]")
    _require(status is None or status.shape[0] == 2, "status must have shape [2]")
    _require(pooling in (SUM, MEAN, NONE), "pooling must be 0, 1 or 2")
    _require(0 < max_width <= min(width, MAX_WIDTH), "max_width does not fit width")
    _require(dtype in OUTPUT_TYPES, "the output must be float32, bfloat16 or float16")
    batch = batch_size(device, features, indices, offsets, per_sample_weights, pooling != NONE)
    return (indices.shape[0] if pooling == NONE else batch, width)


def batch_size(
    device: torch.device,
    features: int,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooled: bool,
) -> int:
    """Checks a request's devices, dtypes and shapes."""
    _check_tensor("indices", indices, device, _INDEX_TYPES)
    _check_tensor("offsets", offsets, device, _INDEX_TYPES)
    _check_tensor("per_sample_weights", per_sample_weights, device, (*OUTPUT_TYPES, torch.float64))
    bags, count = offsets.shape[0] - 1, indices.shape[0]
    if bags < 0 or bags % features:  # formatting a symbolic size would fix it
        raise RuntimeError(
            f"opdeck: offsets must have features * batch + 1 entries, but has {bags + 1} "
            f"for {features} features"
        )
    _require(bags > 0 or count == 0, "there are indices, but offsets has no bag for them")
    if per_sample_weights is not None:
        _require(pooled, "per_sample_weights need sum or mean pooling")
        same = per_sample_weights.shape[0] == count
        _require(same, "per_sample_weights must have the shape of indices")
    return bags // features


def _check_tensor(
    name: str,
    tensor: Tensor | None,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    dims: int = 1,
) -> None:
    if tensor is None:
        return
    if tensor.device != device:
        raise RuntimeError(f"opdeck: {name} must be on {device}, not {tensor.device}")
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"opdeck: {name} must have dtype {_either(dtypes)}, not {tensor.dtype}")
    _require(tensor.dim() == dims, f"{name} must be {dims}-D, not {tensor.dim()}-D")


def _either(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def checked_features(
    weights: Tensor,
    layout: Tensor,
    remapping: Tensor | None,
    pooling: int,
    width: int,
    max_width: int,
) -> list[Feature]:
    features, column = [Feature(*row) for row in layout.tolist()], 0
    remap_size = 0 if remapping is None else len(remapping)
    for number, f in enumerate(features):
        _require(
            f.bits in BITS
            and 0 < f.width <= max_width
            and (f.width == width if pooling == NONE else f.column == column)
            and min(f.start, f.rows, f.limit) >= 0
            and f.start % 4 == 0
            and f.start + f.rows * f.shape.row_bytes + SLACK_BYTES <= len(weights)
            and (
                f.limit == f.rows
                if f.remap_start == NO_REMAPPING
                else 0 <= f.remap_start <= remap_size - f.limit
            ),
            f"the layout of feature {number} does not fit the tensors",
        )
        column += f.width
    _require(pooling == NONE or column == width, "the layout's widths do not add up to width")
    return features


def bad_bags(offsets: Tensor, count: int) -> Tensor:
    """Which bags are bad, for `count` indices. It does not wait for the device."""
    starts, ends = offsets[:-1].long(), offsets[1:].long()
    bad = (starts < 0) | (ends < starts) | (ends > count)
    bad[:1] |= starts[:1] != 0
    bad[-1:] |= ends[-1:] != count
    return bad


def find_rows(feature: Feature, remapping: Tensor | None, indices: Tensor) -> Tensor:
    """Each index's row, PRUNED or BAD."""
    indices = indices.long()
    inside = (indices >= 0) & (indices < feature.limit)
    if remapping is not None and feature.remap_start != NO_REMAPPING and feature.limit:
        indices = remapping[feature.remap_start + indices * inside].long()
        inside = inside & (indices >= PRUNED) & (indices < feature.rows)
    return indices.masked_fill(~inside, BAD)


def raise_first_fault(
    layout: Tensor, remapping: Tensor | None, indices: Tensor, offsets: Tensor
) -> None:
    """Raises for the first bad bag, or else for the first bad index, if there is one."""
    features = [Feature(*row) for row in layout.tolist()]
    batch = (len(offsets) - 1) // len(features)
    if fault := describe_bad_bag([f.table for f in features], offsets, len(indices)):
        raise RuntimeError(fault)
    for number, feature in enumerate(features):
        span = range(int(offsets[number * batch]), int(offsets[(number + 1) * batch]))
        if fault := describe_bad_index(number, feature, remapping, indices, span):
            raise RuntimeError(fault)


def describe_bad_bag(feature_table_map: Sequence[int], offsets: Tensor, count: int) -> str | None:
    found = bad_bags(offsets, count).nonzero()
    if not len(found):
        return None
    bag = int(found[0])
    number = bag // ((len(offsets) - 1) // len(feature_table_map))
    return (
        f"opdeck: offsets {int(offsets[bag])}, {int(offsets[bag + 1])} at position {bag} are no "
        f"bag of table {feature_table_map[number]} (feature {number}): offsets must run from 0 to "
        f"{count}, the number of indices, and never fall"
    )


def describe_bad_index(
    number: int, feature: Feature, remapping: Tensor | None, indices: Tensor, span: range
) -> str | None:
    found = (find_rows(feature, remapping, indices[span.start : span.stop]) == BAD).nonzero()
    if not len(found):
        return None
    position = span[int(found[0])]
    index = int(indices[position])
    fault = "is remapped outside" if 0 <= index < feature.limit else "is out of range for"
    return (
        f"opdeck: index {index} at position {position} {fault} table {feature.table} "
        f"(feature {number}), which takes indices in [0, {feature.limit})"
    )


def positions_in(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that some bags cover, bag after bag, and the bag of each."""
    bags = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    return torch.arange(len(bags), device=bags.device) + shifts[bags], bags
