"""A quantized weight's entries in a state dict: plain tensors, the same on every device.

`packed` has its tiles, and `format` the version and then the layout. A weight that such tiles
cannot hold is there as it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from opdeck.ops.linear.layout import Layout
from opdeck.quantization.linked_copy import LinkedCopy
from opdeck.quantization.weight import QuantizedWeight, from_matrix, from_tiles, repacked

FORMAT_VERSION = 1


def state_keys(key: str) -> tuple[str, str]:
    """The keys of `packed` and `format`, for that of a weight."""
    stem = key.removesuffix("weight") if key.rpartition(".")[2] == "weight" else f"{key}_"
    return f"{stem}packed", f"{stem}format"


def stored_entries(key: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    tiles = _in_tiles(weight)
    if tiles.packing != "tiles" or weight.code_layout.is_wide(tiles.packed):
        return {key: weight}
    packed = _linked(tiles, weight)
    if not isinstance(weight, nn.Parameter):  # a parameter comes only under `keep_vars`
        packed = packed.detach()
    format = torch.tensor([FORMAT_VERSION, *weight.code_layout], device="cpu")
    return dict(zip(state_keys(key), (packed, format), strict=True))


def with_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each pair of `packed` and `format` as the weight that they stand for."""
    joined = dict(state)
    for key, format in state.items():
        stem = key.removesuffix("format")
        if stem != key and f"{stem}packed" in state:
            name = stem[:-1] if stem.endswith("_") else f"{stem}weight"
            layout = Layout(*format[1:].tolist())
            joined[name] = from_tiles(joined.pop(f"{stem}packed"), layout, torch.float32)
            del joined[key]
    return joined


def stored_weight(
    packed: Tensor, format: Tensor | None, own: QuantizedWeight, *, takes_other_scheme: bool
) -> QuantizedWeight:
    """The weight that those entries stand for. It raises `ValueError` if `own` cannot take it."""
    if format is None or format.dim() != 1 or not len(format):
        raise ValueError("its 'format' tensor is missing or damaged")
    (version, *stored), layout = format.tolist(), own.code_layout
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, and this opdeck reads {FORMAT_VERSION}")
    if takes_other_scheme and is_other_scheme(stored, layout):
        layout = layout._replace(bits=stored[2], group_size=stored[3])
    if stored != list(layout):
        raise ValueError(f"it was stored as {stored}, but the module has {layout}")
    shape = [*own.shape[:-2], *layout.shape]
    if (packed.dtype, list(packed.shape)) != (torch.uint8, shape):
        raise ValueError(f"packed is {packed.dtype} {list(packed.shape)}, not torch.uint8 {shape}")
    return from_tiles(packed.detach(), layout, own.dtype)


def is_other_scheme(stored: Sequence[int], own: Layout) -> bool:
    """Whether it is another layout that some release has chosen for such a matrix."""
    schemes = ((4, 32), (8, 64), (8, own.in_features))
    return tuple(stored) != own and tuple(stored) in [(*own[:2], *scheme) for scheme in schemes]


def tiles_of(weight: QuantizedWeight) -> Tensor:
    """Its `packed` entry. A write to it reaches the weight, whatever the device's packing is."""
    return _linked(_in_tiles(weight), weight)


def _in_tiles(weight: QuantizedWeight) -> QuantizedWeight:
    is_devices_own = weight.packing in ("rows", "prepared", "planes")
    return repacked(weight, torch.device("cpu"), "tiles") if is_devices_own else weight


def _linked(tiles: QuantizedWeight, weight: QuantizedWeight) -> Tensor:
    if tiles is weight or weight.is_meta:
        return tiles.packed
    alias = from_matrix(weight.matrix, weight.dtype)
    return LinkedCopy.of(
        tiles.packed,
        read=lambda: _in_tiles(alias).packed,
        write=lambda packed, _: alias.copy_(from_tiles(packed, alias.code_layout, alias.dtype)),
    )
