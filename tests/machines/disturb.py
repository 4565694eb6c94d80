"""Changes to any op's arguments, drawn by hypothesis."""

import torch
from hypothesis import strategies as st

_INTEGERS = st.integers(-3, 130) | st.sampled_from(
    [sign * 2**power + step for power in (15, 31, 32, 62) for sign in (1, -1) for step in (-1, 0)]
    + [2**63 - 1, -(2**63)]
)
_DTYPES = st.sampled_from(
    [getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64", "bool")]
    + [getattr(torch, name) for name in ("uint8", "int8", "int32", "int64")]
)


def relaid(draw, value):
    """The same values, with some tensors moved to other strides and offsets."""
    if isinstance(value, (list, tuple)):
        return type(value)(relaid(draw, item) for item in value)
    if not isinstance(value, torch.Tensor) or draw(st.booleans()):
        return value
    order = list(reversed(range(value.dim())))
    strides, span, gaps = [0] * value.dim(), 1, st.just(0)
    if draw(st.booleans()):  # or else only the offset changes
        order = draw(st.just(order) | st.permutations(order))
        span, gaps = draw(st.sampled_from([1, 1, 2])), st.integers(0, 9)
    for dim in order:
        strides[dim] = span
        span = span * max(value.shape[dim], 1) + draw(gaps)
    offset = draw(st.integers(0, 17))
    filler = torch.nan if value.is_floating_point() else 111
    storage = torch.full((offset + span,), filler, dtype=value.dtype)
    return storage.as_strided(value.shape, strides, offset).copy_(value)


def damaged(draw, schema, args):
    """Arguments that still fit the schema, and probably nothing else."""
    args = list(args)
    places = [i for i, arg in enumerate(args) if not isinstance(arg, (float, type(None)))]
    for place in draw(st.lists(st.sampled_from(places), min_size=1, max_size=2, unique=True)):
        optional = isinstance(schema.arguments[place].type, torch.OptionalType)
        dropped = optional and draw(st.integers(0, 5)) == 5
        args[place] = None if dropped else _damage(draw, args[place])
    return tuple(args)


def _damage(draw, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw(st.sampled_from([value - 1, value + 1, value // 2]) | _INTEGERS)
    if isinstance(value, float):  # in a list
        return value
    if isinstance(value, torch.dtype):
        return draw(_DTYPES)
    if isinstance(value, torch.Tensor):
        return _damage_tensor(draw, value)
    if not value:
        return value
    place = draw(st.integers(0, len(value) - 1))
    replacement = [_damage(draw, value[place]) for _ in range(draw(st.sampled_from([1, 1, 0, 2])))]
    return [*value[:place], *replacement, *value[place + 1 :]]


def _damage_tensor(draw, tensor):
    how = draw(st.sampled_from(["values", "values", "size", "size", "dims", "dtype"]))
    if how == "dtype":
        return tensor.to(draw(_DTYPES))
    if how == "dims" or not tensor.numel() or not tensor.dim():
        return tensor[0] if tensor.dim() and len(tensor) and draw(st.booleans()) else tensor[None]
    if how == "size":
        dim = draw(st.integers(0, tensor.dim() - 1))
        old = tensor.shape[dim]
        size = draw(st.sampled_from([old - 1, old + 1, old // 2, 0]))
        return tensor.index_select(dim, torch.arange(size) % old)
    changed = tensor.clone(memory_format=torch.contiguous_format)
    extremes = st.sampled_from([torch.nan, torch.inf, -torch.inf, 3e38, -1.0, 0.0, 1e-42])
    for place in draw(st.lists(st.integers(0, tensor.numel() - 1), min_size=1, max_size=3)):
        value = draw(extremes if tensor.is_floating_point() else _INTEGERS)
        changed.view(-1)[place] = torch.tensor(value).to(tensor.dtype)
    return changed
