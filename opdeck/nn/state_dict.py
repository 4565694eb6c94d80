"""A quantized weight's entries in a state dict: plain tensors, the same on every device.

`packed` holds the tiles, so that a file does not depend on the device that wrote it. `format` holds
the version and then the layout. Version 2 is for compact tiles, and adds their scheme. A weight
that neither version can hold is stored as itself.
"""

import torch
from torch import Tensor, nn

from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, Scales
from opdeck.quantization.linked_copy import LinkedCopy, unlinked
from opdeck.quantization.packings import stored
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.weight import QuantizedWeight, from_matrix, from_tiles

_TILES_VERSION, _COMPACT_VERSION = 1, 2

Form = tuple[Layout, str | None]  # with the packing, if that is compact


def state_keys(key: str) -> tuple[str, str]:
    """The keys of `packed` and `format` that replace a weight's key."""
    stem = key.removesuffix("weight") if key.rpartition(".")[2] == "weight" else f"{key}_"
    return f"{stem}packed", f"{stem}format"


def stored_entries(key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    tiles = _in_tiles(weight)
    if tiles.packing in SCHEMES:
        numbers = [_COMPACT_VERSION, *stored.numbers_of(tiles), *_padding(tiles)]
    elif tiles.packing == "tiles" and not tiles.layout.is_wide(tiles.parts[0]):
        numbers = [_TILES_VERSION, *tiles.layout]
    else:
        return {key: weight}
    packed = _linked(tiles, weight)
    if not isinstance(weight, nn.Parameter):  # a parameter comes only under `keep_vars`
        packed = packed.detach()
    return dict(zip(state_keys(key), (packed, torch.tensor(numbers, device="cpu")), strict=True))


def _padding(tiles: PackedMatrix) -> list[int]:
    """Zeros that give `format` a different length for each scheme and code width.

    torch.distributed.checkpoint writes straight into `packed` once all shapes agree, and the tiles
    of two schemes may have the same shape.
    """
    levels, scales = SCHEMES[tiles.packing]
    return [0] * ((levels * len(Scales) + scales) * 5 + tiles.layout.bits - 4)


def with_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each pair of `packed` and `format` as the weight that they stand for."""
    joined = dict(state)
    for key, format in state.items():
        stem = key.removesuffix("format")
        if stem != key and f"{stem}packed" in state:
            name = stem[:-1] if stem.endswith("_") else f"{stem}weight"
            joined[name] = _weight(joined.pop(f"{stem}packed"), _form_in(format), torch.float32)
            del joined[key]
    return joined


def stored_weight(
    packed: Tensor, format: Tensor | None, own: QuantizedWeight, *, takes_other_scheme: bool
) -> QuantizedWeight:
    """The weight that those entries stand for. It raises `ValueError` if `own` cannot take it."""
    form, own_form = _form_in(format), form_of(own)
    if form != own_form and not may_become(own_form, form, takes_other_scheme=takes_other_scheme):
        raise ValueError(f"it was stored as {list(form[0])}, but the module has {own.code_layout}")
    weight = _weight(packed.detach(), form, own.dtype)
    if weight.shape != own.shape:
        raise ValueError(f"packed holds {list(weight.shape)} values, not {list(own.shape)}")
    return weight


def form_of(weight: QuantizedWeight) -> Form:
    return weight.code_layout, weight.matrix.compact_packing


def may_become(own: Form, given: Form, *, takes_other_scheme: bool) -> bool:
    """Whether a module with the form `own` switches to the form `given` when it loads it.

    No constructor makes a compact weight, so a new layer must accept one. A compact layer must
    accept any form, since earlier releases stored the same layer in others.
    """
    (own_layout, own_packing), (layout, packing) = own, given
    if given == own or layout[:2] != own_layout[:2]:
        return False
    if own_packing is not None:
        return True
    if packing is not None:
        return takes_other_scheme or own_layout.bits < 8 or layout.bits == 8
    chosen_by_releases = ((4, 32), (8, 64), (8, layout.in_features))
    return takes_other_scheme and layout[2:] in chosen_by_releases


def tiles_of(weight: QuantizedWeight) -> Tensor:
    """Its `packed` entry. A write to it reaches the weight, whatever the device's packing is."""
    return _linked(_in_tiles(weight), weight)


def _form_in(format: Tensor | None) -> Form:
    if format is None or format.dim() != 1 or not len(format):
        raise ValueError("its 'format' tensor is missing or damaged")
    version, *numbers = format.tolist()
    if version == _TILES_VERSION:
        return stored.checked_layout(numbers), None
    if version == _COMPACT_VERSION:
        layout, scheme = stored.described_by(numbers[:6])
        return layout, scheme.packing
    raise ValueError(
        f"it has format version {version}, and this opdeck reads up to {_COMPACT_VERSION}"
    )


def _weight(packed: Tensor, form: Form, dtype: torch.dtype) -> QuantizedWeight:
    layout, packing = form
    if packing is not None:
        return from_matrix(stored.compact_matrix(unlinked(packed), layout, SCHEMES[packing]), dtype)
    if layout.bits not in (4, 8):
        raise ValueError(f"its format is damaged: version 1 has no codes of {layout.bits} bits")
    stored.check_tiles(packed, (*packed.shape[:-3][:1], *layout.shape))
    return from_tiles(packed, layout, dtype)


def _in_tiles(weight: QuantizedWeight) -> PackedMatrix:
    matrix = weight.matrix.unprepared()
    is_devices_own = matrix.packing in ("rows", "planes")
    return matrix.to(torch.device("cpu"), "tiles") if is_devices_own else matrix


def _linked(tiles: PackedMatrix, weight: QuantizedWeight) -> Tensor:
    if tiles.parts[0] is weight.packed or weight.is_meta:
        return tiles.parts[0]
    alias = from_matrix(weight.matrix, weight.dtype)

    def write(packed: Tensor, _: bool) -> None:
        alias.copy_(from_matrix(tiles._replace(parts=[packed, *tiles.parts[1:]]), alias.dtype))

    return LinkedCopy.of(tiles.parts[0], read=lambda: _in_tiles(alias).parts[0], write=write)
