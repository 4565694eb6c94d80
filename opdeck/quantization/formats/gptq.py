"""GPTQ checkpoints, as GPTQModel and AutoGPTQ write them.

A weight is `(code - zero) * scale`. Codes are packed along the inputs, and zero points along the
outputs::

    qweight  int32 [inputs * bits / 32, outputs]
    qzeros   int32 [groups, outputs * bits / 32]
    scales   float [groups, outputs]
    g_idx    int32 [inputs], the group of each input (required with act-order)
"""

import torch
from torch import Tensor

from opdeck.ops.linear.packings.layout import Layout
from opdeck.quantization.weight import QuantizedWeight

from .codes import column_order, from_zero_points, require_matrices, unpack_words
from .format import Parts, Settings
from .settings import Scheme, check_shared, packings_of, schemes_of

METHOD = "gptq"
PARTS = ("qweight", "qzeros", "scales", "g_idx")
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def check(settings: Settings) -> None:
    if others := packings_of(settings) - {"gptq", "gptq_v2"}:
        raise ValueError(f"opdeck reads GPTQ's formats gptq and gptq_v2, not {min(others)}")
    # An override's bits are checked only when a layer has them.
    if (bits := schemes_of(settings)[0].bits) not in _ONE_IN_EACH_FIELD:
        raise ValueError(f"opdeck reads GPTQ with 2, 4 or 8 bits, not {bits}")
    check_shared(settings, "GPTQ's")


def read(parts: Parts, settings: Settings) -> QuantizedWeight:
    require_matrices(parts, *PARTS[:3])
    words, scale, group_of = parts["qweight"].T, parts["scales"].T, parts.get("g_idx")
    groups, fitting = scale.shape[1], _fitting(parts, schemes_of(settings))
    bits = fitting[0].bits
    if bits not in _ONE_IN_EACH_FIELD:
        raise ValueError(f"it has {bits} bits, and opdeck reads 2, 4 or 8")
    width = _width(parts, bits)
    if group_of is not None:
        size, order = column_order(group_of, groups, width)
    elif groups > 1 and any(scheme.is_act_order for scheme in fitting):
        raise ValueError("it lacks its g_idx, which the setting desc_act needs")
    elif len(sizes := {scheme.size_of(groups, width) or width for scheme in fitting}) > 1:
        raise ValueError(f"it lacks its g_idx, and its groups may have any size of {sorted(sizes)}")
    else:
        size, order = sizes.pop(), None
    zero = _zero_points(parts["qzeros"], bits, len(words), settings).T
    codes = unpack_words(words, bits, width)
    codes = codes if order is None else codes[:, order]
    return from_zero_points(codes, scale, zero, Layout(len(words), width, bits, size), order)


def _width(parts: Parts, bits: int) -> int:
    """The number of inputs. Without a `g_idx`, the last word is taken to be full."""
    return parts["g_idx"].numel() if "g_idx" in parts else len(parts["qweight"]) * 32 // bits


def _fitting(parts: Parts, schemes: list[Scheme]) -> list[Scheme]:
    """The schemes that match the shapes of this layer's tensors."""
    (words, rows), groups = parts["qweight"].shape, len(parts["scales"])
    fitting = [
        scheme
        for scheme in schemes
        if scheme.bits > 0
        and (width := _width(parts, scheme.bits))
        and -(-width * scheme.bits // 32) == words
        and -(-rows * scheme.bits // 32) == parts["qzeros"].shape[1]
        and scheme.size_of(groups, width)
    ]
    if not fitting:
        shapes = ", ".join(f"{name} {list(parts[name].shape)}" for name in PARTS if name in parts)
        raise ValueError(
            f"its {shapes} do not fit the settings bits {schemes[0].bits} "
            f"and group_size {schemes[0].group_size}"
        )
    return fitting


def _zero_points(words: Tensor, bits: int, rows: int, settings: Settings) -> Tensor:
    """The format `gptq` stores each zero point minus one, and `gptq_v2` stores it unchanged."""
    stored, middle = unpack_words(words, bits, rows), 2 ** (bits - 1)
    is_one_less = "gptq_v2" not in packings_of(settings)
    symmetries = {scheme.is_symmetric for scheme in schemes_of(settings)}
    # A symmetric grid's zero point is its midpoint. These show that the format is mislabelled.
    if True in symmetries and (stored == (middle if is_one_less else middle - 1)).all():
        if False in symmetries:
            raise ValueError("its zero points are not stored as its checkpoint_format says")
        return torch.full_like(stored, middle)
    if not is_one_less:
        return stored
    # GPTQModel subtracts from whole words, so that a zero borrows from the next field.
    if "pack_dtype" in settings or "gptqmodel" in str(settings.get("meta")):
        return unpack_words(words + _ONE_IN_EACH_FIELD[bits], bits, rows)
    return (stored + 1) & (2**bits - 1)
