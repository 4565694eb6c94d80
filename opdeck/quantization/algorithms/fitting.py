"""Quantizes a float weight: chooses its codes and scales, and packs them."""

import torch
from torch import Tensor

from opdeck.ops import quantizer
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import BLOCK, TILE, Codes, Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, Levels, Scales, Scheme
from opdeck.ops.quantizer import operators
from opdeck.quantization.packings.conversion import find_units
from opdeck.quantization.packings.matrix import PackedMatrix, Parts, map_matrices
from opdeck.quantization.packings.registry import PACKINGS

from .compact_fitting import INT8_MULTIPLES, fit_compact, range_obstacle
from .gptq import compensated, plan_compensation
from .levels import LevelSet
from .scale_search import importance_of, with_offsets

# Weights are quantized this many at a time, so that the work stays in cache and needs no second
# float copy.
_CHUNK = 1 << 17
_COMPENSATED_ROWS = 256 * TILE


def choose_layout(
    out_features: int,
    in_features: int,
    bits: int,
    group_size: int | None,
    scheme: Scheme | None = None,
) -> Layout:
    """Check the arguments, and return the layout for a compact `scheme` or else for tiles."""
    if scheme is None and bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if out_features < 1 or in_features < 1:
        raise ValueError(f"a weight of shape {[out_features, in_features]} has nothing to quantize")
    if group_size is None:
        group_size = in_features if bits == 8 else BLOCK
    if not isinstance(group_size, int) or group_size < 1:
        raise ValueError(f"group_size must be a positive integer or None, not {group_size!r}")
    layout = Layout(out_features, in_features, bits, min(group_size, in_features))
    if scheme is not None and (obstacle := compact.obstacle(layout, scheme)):
        raise ValueError(obstacle)
    return layout


def wide_enough(scheme: Scheme, values: Tensor, bits: int) -> Scheme:
    """The scheme, with fp32 scales if the values are too small or too large for its own."""
    if values.is_meta or not range_obstacle(_row_peaks(values), bits, scheme):
        return scheme
    return scheme._replace(scales=Scales.FLOAT32)


def quantize_matrices(
    values: Tensor,
    layout: Layout,
    packing: str,
    moments: Tensor | None = None,
    multiples: range = INT8_MULTIPLES,
) -> PackedMatrix:
    """Quantize a float matrix, or a stack of them, into `packing`.

    `moments` describes the layer's inputs. A vector of their mean squares weights the scale search,
    and the matrix `x.T @ x` also turns on GPTQ. `multiples` restricts scales that are multiples of
    a unit, since GGUF's block types hold fewer of them than the packing does.
    """
    scheme = SCHEMES.get(packing)
    if values.is_meta:
        shape = layout.shape if scheme is None else compact.shape_of(layout, scheme)
        tiles = values.new_empty(*values.shape[:-2], *shape, dtype=torch.uint8)
        return PackedMatrix([tiles], packing, layout)
    if scheme is not None and (obstacle := range_obstacle(_row_peaks(values), layout.bits, scheme)):
        raise ValueError(f"fp16 scales cannot hold this weight: {obstacle}")

    def quantize(matrix: Tensor) -> Parts:
        return _quantize(matrix, layout, packing, moments, multiples)

    parts = map_matrices(quantize, [values], is_stack=values.dim() == 3)
    return PackedMatrix(parts, packing, layout)


def _quantize(
    weight: Tensor, layout: Layout, packing: str, moments: Tensor | None, multiples: range
) -> Parts:
    plan = plan_compensation(moments) if moments is not None and moments.dim() == 2 else None
    importance, scheme = _importance(moments, weight, layout), SCHEMES.get(packing)
    tiled = Levels.SIGNED if layout.bits == 8 else Levels.OFFSETS
    levels = LevelSet.of(tiled if scheme is None else scheme.levels, layout.bits)
    budget = _CHUNK if weight.is_cpu else 256 * _CHUNK
    step = max(1, budget // (TILE * layout.in_features)) * TILE
    pieces = []
    # GPTQ makes a few calls for each column however many rows it has, so it takes larger chunks.
    for rows in weight.detach().split(max(step, _COMPENSATED_ROWS) if plan else step):
        rows = rows.float().contiguous()
        if not torch.stack(rows.aminmax()).isfinite().all():
            raise ValueError("the weight holds a NaN or an infinity")
        if scheme is not None:
            runs = [fit_compact(x, layout, scheme, importance, multiples) for x in rows.split(step)]
            codes = _joined(runs)
        elif layout.bits == 8:
            codes = _fit_int8(rows, layout.group_size)
        else:
            codes = _fit_int4(rows, layout.group_size, importance, step, levels.most)
        if plan:
            codes = compensated(rows, codes, layout.group_size, levels, plan)
        if scheme is not None and scheme.units == 1 and multiples == INT8_MULTIPLES:
            # Use the units that `find_units` recovers from the scales, so that a saved folder need
            # not store them.
            codes = codes._replace(units=find_units(codes.scale[..., None], layout))
        pieces.append(PACKINGS[packing].pack(codes, layout))
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def _row_peaks(values: Tensor) -> Tensor:
    """Each row's largest magnitude. A row that is not finite gives 0, and raises in `_quantize`."""
    values = values.detach()
    return torch.maximum(values.amax(-1), -values.amin(-1)).float().nan_to_num(0, 0, 0)


def _joined(runs: list[Codes]) -> Codes:
    fields = zip(*runs, strict=True)
    return Codes(*(None if each[0] is None else torch.cat(each) for each in fields))  # type: ignore[arg-type]


def _importance(moments: Tensor | None, weight: Tensor, layout: Layout) -> Tensor:
    """How much each column counts in the scale search. It is never 0, as an estimate may be wrong.

    Each value is relative to its own group, so that a shard of whole groups is quantized as in the
    whole matrix.
    """
    if moments is None:
        return weight.new_ones(weight.shape[1], dtype=torch.float32)
    energy = moments.diagonal() if moments.dim() == 2 else moments
    missing = layout.groups * layout.group_size - layout.in_features
    groups = torch.cat([energy, energy[-1:].expand(missing)]).view(layout.groups, -1)
    middle = groups.sort().values[:, layout.group_size // 2, None]
    return (groups / middle).flatten()[: layout.in_features].nan_to_num(1.0).clamp(0.05, 1e6)


def _fit_int8(rows: Tensor, group_size: int) -> Codes:
    codes, scale, _ = operators.quantize(rows, None, 8, group_size, True)
    return Codes(codes.to(torch.int8), scale, None)


def _fit_int4(rows: Tensor, group_size: int, importance: Tensor, step: int, top: int) -> Codes:
    def in_groups(x: Tensor) -> list[Tensor]:
        whole = x.shape[1] - x.shape[1] % group_size
        parts = (x[:, :whole].unflatten(1, (-1, group_size)), x[:, None, whole:])
        return [part.movedim(-1, 0).contiguous() for part in parts if part.numel()]

    def search(values: Tensor, weights: Tensor) -> Tensor:
        return torch.stack(with_offsets(values, importance_of(values, weights), top), -1)

    weights = in_groups(importance[None])
    grids = [torch.cat([*map(search, in_groups(x), weights)], 1) for x in rows.split(step)]
    # Codes are rounded against the scale and offset as they will be stored.
    scale, offset = torch.cat(grids).bfloat16().unbind(-1)
    codes = quantizer.reference.round_to_codes(rows, scale, offset, None, group_size, 0, top)
    return Codes(codes.to(torch.uint8), scale, offset)
