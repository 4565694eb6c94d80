"""What the formats share: codes packed into int32 words, and groups with a zero point."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import Levels, Scales, Scheme
from opdeck.ops.quantizer.reference import spread
from opdeck.quantization.packings.conversion import exact_in
from opdeck.quantization.weight import QuantizedWeight, from_codes, in_scheme

from .format import Parts


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row, which fill its int32 words from the lowest bit up."""
    if words.dtype != torch.int32 or words.dim() != 2 or words.shape[1] != -(-count * bits // 32):
        raise ValueError(
            f"{words.dtype} {list(words.shape)} is not rows of {count} {bits}-bit codes"
        )
    octets = bit_cast(words.flatten().contiguous(), torch.uint8).view(len(words), -1)
    run_bytes, run = _run_of(bits)
    octets = F.pad(octets, (0, -octets.shape[1] % run_bytes)).unflatten(1, (-1, run_bytes))
    fields = []
    for index in range(run):
        at, shift = divmod(index * bits, 8)
        field = octets[..., at] >> shift
        if shift + bits > 8:
            field |= octets[..., at + 1] << 8 - shift
        fields.append(field & 2**bits - 1)
    return torch.stack(fields, -1).flatten(1)[:, :count]


def pack_words(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_words`."""
    (run_bytes, run), words = _run_of(bits), -(-fields.shape[1] * bits // 32)
    fields = F.pad(fields, (0, -fields.shape[1] % 32)).unflatten(1, (-1, run))
    octets = fields.new_zeros(*fields.shape[:2], run_bytes)
    for index in range(run):
        at, shift = divmod(index * bits, 8)
        octets[..., at] |= fields[..., index] << shift
        if shift + bits > 8:
            octets[..., at + 1] |= fields[..., index] >> 8 - shift
    return bit_cast(octets.flatten(1), torch.int32)[:, :words]


def _run_of(bits: int) -> tuple[int, int]:
    """The fewest bytes that hold a whole number of values, and that number."""
    common = math.gcd(bits, 8)
    return bits // common, 8 // common


def from_zero_points(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
    layout: Layout,
    order: Tensor | None = None,
    *,
    prefers_tiles: bool = False,
) -> QuantizedWeight:
    """The weight `(codes - zero) * scale`, from unsigned codes, in the smallest exact packing."""
    check_grid(scale, layout)
    check_grid(zero, layout)
    if not scale.is_floating_point():
        raise ValueError(f"its scales are {scale.dtype}, not floats")
    scale, bits = scale.float(), layout.bits
    levels = Levels.SIGNED if (zero == 2 ** (bits - 1)).all() else Levels.ZERO_POINTS

    def compact_with(*kinds: Scales) -> QuantizedWeight | None:
        schemes = [Scheme(levels, scales) for scales in kinds]
        return in_first_exact(schemes, codes, scale, zero, layout, order=order)

    # More devices have kernels for tiles, and int8 with a scale for each row is no larger in them.
    keeps_tiles = prefers_tiles or order is not None or (bits == 8 and layout.groups == 1)
    if bits in (5, 6) or not keeps_tiles:
        wider = () if bits == 8 else (Scales.FLOAT32,)
        if (weight := compact_with(Scales.FLOAT16, *wider)) is not None:
            return weight
    if bits <= 4:
        return from_offsets(codes, scale, -zero.float() * scale, layout._replace(bits=4), order)
    signed = codes.short() - spread(zero.short(), layout.group_size, layout.in_features)
    if signed.min() >= -128 and signed.max() <= 127:
        int8 = Codes(signed.to(torch.int8), scale, None)
        return from_codes(int8, layout._replace(bits=8), torch.float32, order)
    if (weight := compact_with(Scales.FLOAT16, Scales.FLOAT32)) is not None:
        return weight
    return from_offsets(codes, scale, -zero.float() * scale, layout, order)


def in_first_exact(
    schemes: Sequence[Scheme],
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
    layout: Layout,
    units: Tensor | None = None,
    order: Tensor | None = None,
) -> QuantizedWeight | None:
    """`(codes - zero) * scale` in the first of `schemes` that holds it exactly, or else None."""
    middle, scale = 2 ** (layout.bits - 1), scale.float()
    layout = layout._replace(bits=max(layout.bits, compact.BITS[0]))
    for scheme in schemes:
        if scheme.levels is Levels.ZERO_POINTS:
            own = Codes(codes, scale, -zero.float() * scale, units)
        elif scheme.levels is Levels.SIGNED and (zero == middle).all():
            own = Codes(bit_cast(codes - middle, torch.int8), scale, None, units)
        else:
            continue
        if (exact := exact_in(scheme, own, layout)) is not None:
            return in_scheme(exact, layout, scheme, torch.float32, order)
    return None


def from_offsets(
    codes: Tensor, scale: Tensor, offset: Tensor, layout: Layout, order: Tensor | None = None
) -> QuantizedWeight:
    """The weight `codes * scale + offset`. Scales and offsets are bf16 where that is exact."""
    check_grid(scale, layout)
    check_grid(offset, layout)
    fits_bf16 = layout.bits == 4 and all(torch.equal(t.bfloat16(), t) for t in (scale, offset))
    grid = (part.to(torch.bfloat16 if fits_bf16 else torch.float32) for part in (scale, offset))
    return from_codes(Codes(codes, *grid), layout, torch.float32, order)


def column_order(groups: Tensor, count: int, width: int) -> tuple[int, Tensor | None]:
    """Reads a `g_idx`, which has the group of each column.

    Returns the group size, and the permutation that makes each group's columns contiguous, or None
    if they already are.
    """
    if groups.shape != (width,):
        raise ValueError(f"its g_idx is {list(groups.shape)}, not [{width}]")
    ordered, order = groups.long().sort(stable=True)
    size = int((ordered == 0).sum())
    every = torch.arange(len(groups), device=groups.device)
    if not size or -(-len(groups) // size) != count or not torch.equal(ordered, every // size):
        raise ValueError(f"its g_idx does not make {count} groups of one size")
    return size, None if torch.equal(order, every) else order


def check_grid(grid: Tensor, layout: Layout) -> None:
    """Raises unless `grid` has one finite scale or zero point for each group of the layout."""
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
