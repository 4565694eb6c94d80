"""GPTQ checkpoints, as GPTQModel and AutoGPTQ write them. Codes are packed along the inputs."""

from typing import Any

import torch
from torch import Tensor

from opdeck.nn import QuantizedWeight
from opdeck.ops.linear import Layout

from ._codes import column_order, from_zero_points, require_parts, unpack_words

METHOD = "gptq"
PARTS = ("qweight", "qzeros", "scales", "g_idx")
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def check(settings: dict[str, Any]) -> None:
    if (format := _format(settings)) not in ("gptq", "gptq_v2"):
        raise ValueError(f"opdeck reads GPTQ's formats gptq and gptq_v2, not {format}")
    if (bits := settings.get("bits")) not in _ONE_IN_EACH_FIELD:
        raise ValueError(f"opdeck reads GPTQ with 2, 4 or 8 bits, not {bits!r}")
    if odd := [name for name in ("rotation", "adapter") if settings.get(name)]:
        raise ValueError(f"opdeck does not apply GPTQ's {odd[0]}")


def read(parts: dict[str, Tensor], settings: dict[str, Any]) -> QuantizedWeight:
    require_parts(parts, *PARTS[:3])
    words, zeros, scale = parts["qweight"].T, parts["qzeros"], parts["scales"].T
    bits, groups = settings["bits"], parts.get("g_idx")
    if groups is None:
        width, size = words.shape[1] * 32 // bits, settings.get("group_size", -1)
        groups = torch.arange(width, device=words.device) // (size if size > 0 else width)
    elif (bits := words.shape[1] * 32 // len(groups)) not in _ONE_IN_EACH_FIELD:  # a layer's own
        raise ValueError(f"it has {bits} bits, and opdeck reads 2, 4 or 8")
    size, order = column_order(groups, scale.shape[1])
    if _format(settings) == "gptq" and zeros.dtype == torch.int32:
        zeros = zeros + _ONE_IN_EACH_FIELD[bits]  # one was taken from each, with borrows
    codes, zero = unpack_words(words, bits, len(groups)), unpack_words(zeros, bits, len(words)).T
    codes = codes if order is None else codes[:, order]
    return from_zero_points(codes, scale, zero, Layout(*codes.shape, bits, size), order)  # type: ignore[call-arg]


def _format(settings: dict[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
