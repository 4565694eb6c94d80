"""What the formats share: codes in 32-bit words, and groups with a zero point."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.linear.layout import BLOCK, Codes, Layout
from opdeck.ops.quantizer.reference import spread
from opdeck.quantization.weight import QuantizedWeight, from_codes

from .format import Parts


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Each row's first `count` fields, which fill its int32 words from the lowest bit up."""
    if words.dtype != torch.int32 or words.dim() != 2 or words.shape[1] != -(-count * bits // 32):
        raise ValueError(
            f"{words.dtype} {list(words.shape)} is not rows of {count} {bits}-bit codes"
        )
    octets = bit_cast(words.flatten().contiguous(), torch.uint8).view(len(words), -1)
    fields = [octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(1)[:, :count]


def pack_words(fields: Tensor, bits: int) -> Tensor:
    fields = F.pad(fields, (0, -fields.shape[1] % (32 // bits))).unflatten(1, (-1, 8 // bits))
    octets = fields[..., 0].clone(memory_format=torch.contiguous_format)
    for index in range(1, 8 // bits):
        octets |= fields[..., index] << index * bits
    return bit_cast(octets, torch.int32)


def from_zero_points(
    codes: Tensor, scale: Tensor, zero: Tensor, layout: Layout, order: Tensor | None = None
) -> QuantizedWeight:
    """The weight `(codes - zero) * scale`, from unsigned codes."""
    check_grid(scale, layout)
    check_grid(zero, layout)
    if not scale.is_floating_point():
        raise ValueError(f"its scales are {scale.dtype}, not floats")
    scale = scale.float()
    if layout.bits <= 4:
        return from_offsets(codes, scale, -zero.float() * scale, layout._replace(bits=4), order)
    signed = codes.short() - spread(zero.short(), layout.group_size, layout.in_features)
    layout = layout._replace(bits=8)
    if signed.min() >= -128 and signed.max() <= 127:
        return from_codes(Codes(signed.to(torch.int8), scale, None), layout, torch.float32, order)
    values = signed * spread(scale, layout.group_size, layout.in_features)
    return as_int8(values if order is None else values[:, order.argsort()], "asymmetric 8-bit")


def from_offsets(
    codes: Tensor, scale: Tensor, offset: Tensor, layout: Layout, order: Tensor | None = None
) -> QuantizedWeight:
    """The weight `codes * scale + offset`, with its groups' numbers in bf16 if that is exact."""
    check_grid(scale, layout)
    check_grid(offset, layout)
    is_short = layout.bits == 4 and all(torch.equal(t.bfloat16(), t) for t in (scale, offset))
    grid = (part.to(torch.bfloat16 if is_short else torch.float32) for part in (scale, offset))
    return from_codes(Codes(codes, *grid), layout, torch.float32, order)


def as_int8(values: Tensor, kind: str) -> QuantizedWeight:
    warnings.warn(
        f"opdeck cannot hold {kind} weights exactly, and rounds them to int8", stacklevel=1
    )
    return QuantizedWeight.from_float(values, 8, BLOCK)


def column_order(groups: Tensor, count: int, width: int) -> tuple[int, Tensor | None]:
    """From each column's group: the groups' size, and the order, if any, that makes them runs."""
    if groups.shape != (width,):
        raise ValueError(f"its g_idx is {list(groups.shape)}, not [{width}]")
    ordered, order = groups.long().sort(stable=True)
    size = int((ordered == 0).sum())
    every = torch.arange(len(groups), device=groups.device)
    if not size or -(-len(groups) // size) != count or not torch.equal(ordered, every // size):
        raise ValueError(f"its g_idx does not make {count} groups of one size")
    return size, None if torch.equal(order, every) else order


def check_grid(grid: Tensor, layout: Layout) -> None:
    if grid.shape != (shape := (layout.out_features, layout.groups)):
        raise ValueError(f"its scales or zero points are {list(grid.shape)}, not {list(shape)}")
    if not grid.isfinite().all():
        raise ValueError("a scale is a NaN or an infinity")


def require_parts(parts: Parts, *names: str) -> None:
    if missing := [name.format("weight") for name in names if name not in parts]:
        raise ValueError(f"it lacks its {missing[0]}")


def require_matrices(parts: Parts, *names: str) -> None:
    require_parts(parts, *names)
    for name in names:
        if parts[name].dim() != 2 or not parts[name].numel():
            raise ValueError(f"its {name} is {list(parts[name].shape)}, not a matrix")
