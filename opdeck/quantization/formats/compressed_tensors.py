"""compressed-tensors' integer layouts, which are also what opdeck saves.

A weight is `(code - zero_point) * scale`. Its codes are packed into int32 words, or are one int8
each under the parameter's own name. `{}_offset`, in place of the zero point, is opdeck's addition.
"""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.linear.layout import Layout
from opdeck.quantization.weight import QuantizedWeight, codes_of

from .codes import (
    column_order,
    from_offsets,
    from_zero_points,
    pack_words,
    require_parts,
    unpack_words,
)
from .format import Parts, Settings
from .settings import refuse_unknown

METHOD = "compressed-tensors"
PARTS = ("{}", "{}_packed", "{}_scale", "{}_zero_point", "{}_shape", "{}_g_idx", "{}_offset")
_PACKED, _UNPACKED = "pack-quantized", "naive-quantized"
# The settings that are read, and those that leave the weights' values as they are.
_SETTINGS = {"quant_method", "config_groups", "format", "sparsity_config"}
_SETTINGS |= {"opdeck", "opdeck_id", "opdeck_rounds_per_token"}
_SETTINGS |= {"ignore", "quantization_status", "version", "global_compression_ratio", "provider"}
_SETTINGS |= {"kv_cache_scheme", "run_compressed", "dequantize", "use_optimized_inference"}
_OF_A_GROUP = {"targets", "weights", "format", "input_activations", "output_activations"}
_OF_WEIGHTS = {"num_bits", "type", "symmetric", "strategy", "group_size", "actorder"}
_OF_WEIGHTS |= {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}
_REORDERING = (True, "group", "dynamic")  # the values of `actorder` that need a g_idx


class Scheme(NamedTuple):
    bits: int
    group_size: int | None  # None: a whole row
    symmetric: bool
    is_packed: bool
    is_reordered: bool


def check(settings: Settings) -> None:
    refuse_unknown(settings, _SETTINGS, "compressed-tensors'")
    if (sparsity := settings.get("sparsity_config")) and sparsity.get("format") != "dense":
        raise ValueError("opdeck does not apply compressed-tensors' sparsity_config")
    for name, group in (settings.get("config_groups") or {}).items():
        refuse_unknown(group, _OF_A_GROUP, f"{name}'s")
        if weights := group.get("weights"):
            _check_weights(weights, _text(group.get("format") or settings.get("format")))
        try:
            _names(group, "")
        except re.error as error:
            raise ValueError(f"a target of {name} is no regular expression: {error}") from None


def _check_weights(weights: Settings, format: str) -> None:
    kind, strategy = _text(weights.get("type", "int")), _text(weights.get("strategy"))
    if (
        format not in (_PACKED, _UNPACKED, "int-quantized")
        or (kind, weights.get("num_bits")) not in (("int", 2), ("int", 4), ("int", 8))
        or strategy not in ("group", "channel", "tensor")
    ):
        raise ValueError(
            "opdeck reads compressed-tensors' 2, 4 and 8-bit integers by group, channel or "
            f"tensor, not {format} {kind}{weights.get('num_bits')} by {strategy}"
        )
    refuse_unknown(weights, _OF_WEIGHTS, "the weights'")
    size, order = weights.get("group_size"), _text(weights.get("actorder"))
    if strategy == "group" and (type(size) is not int or size <= 0):
        raise ValueError(f"its setting group_size must be positive, not {size!r}")
    if order not in (None, False, "weight", "static", *_REORDERING):
        raise ValueError(f"opdeck does not apply compressed-tensors' actorder {order!r}")


def settings_of(module: str, settings: Settings) -> Settings:
    """With only the groups whose targets name this module, if there are any."""
    groups = (settings.get("config_groups") or {}).items()
    own = {name: group for name, group in groups if _names(group, module)}
    return settings | {"config_groups": own} if own else settings


def _names(group: Settings, module: str) -> bool:
    return any(
        re.match(target.removeprefix("re:"), module)
        if target.startswith("re:")
        else target == module
        for target in group.get("targets") or ()
    )


def read(parts: Parts, settings: Settings) -> QuantizedWeight:
    """The shapes say which of the settings' schemes a weight has. opdeck's own need no settings."""
    require_parts(parts, "{}_scale")
    if parts["{}_scale"].dim() == 3:
        matrices = (
            {n: part[at] for n, part in parts.items()} for at in range(len(parts["{}_scale"]))
        )
        return torch.stack([read(matrix, settings) for matrix in matrices])  # type: ignore[return-value]
    schemes = _schemes(settings)
    if "{}_g_idx" in parts and parts["{}_g_idx"].max() < 0:  # it is -1 until it is used
        parts = {name: part for name, part in parts.items() if name != "{}_g_idx"}
    _check_parts(parts, schemes, is_ours="opdeck" in settings)
    codes, zero, bits = _unpacked(parts) if "{}" in parts else _packed(parts, schemes)
    rows, width = codes.shape
    scale = parts["{}_scale"]
    # Our settings have one scheme for a module, even if it has two stacks with different groups.
    if (
        schemes
        and "opdeck" not in settings
        and not any(_fits(s, scale, rows, width) for s in schemes)
    ):
        raise ValueError(
            f"its scales {list(scale.shape)} for [{rows}, {width}] codes do not fit the settings "
            "strategy and group_size"
        )
    scale = scale.reshape(1, 1).expand(rows, 1) if scale.numel() == 1 else scale
    size, order = _group_size(width, scale.shape[-1], schemes), None
    if "{}_g_idx" in parts:
        size, order = column_order(parts["{}_g_idx"], scale.shape[-1], width)
        codes = codes if order is None else codes[:, order]
    if (shift := parts.get("{}_offset")) is None:
        shift = torch.tensor(2 ** (bits - 1), device=codes.device) if zero is None else zero
        shift = shift.reshape(1, 1).expand(scale.shape) if shift.numel() == 1 else shift
    for whole in sorted(settings.get("opdeck", {}).get("ragged_group_sizes", ()), reverse=True):
        if (joined := _joined((scale, shift), width, size, whole)) is not None:
            (scale, shift), size = joined, whole
            break
    make = from_offsets if "{}_offset" in parts else from_zero_points
    return make(codes, scale, shift, Layout(rows, width, bits, size), order)


def _schemes(settings: Settings) -> list[Settings]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _check_parts(parts: Parts, schemes: list[Settings], *, is_ours: bool) -> None:
    """That each part has a use, and that none is missing which all of the schemes need."""
    if "{}_offset" in parts and not is_ours:
        raise ValueError("it has a weight_offset, which is no part of compressed-tensors")
    for one, other in (("{}", "{}_packed"), ("{}_zero_point", "{}_offset")):
        if one in parts and other in parts:
            raise ValueError(f"it has both a {one} and a {other}".replace("{}", "weight"))
    if not schemes:
        return
    is_asymmetric = not any(scheme.get("symmetric", True) for scheme in schemes)
    if is_asymmetric and not parts.keys() & {"{}_zero_point", "{}_offset"}:
        raise ValueError("it has no zero point, and the setting symmetric is false")
    is_reordered = all(_text(scheme.get("actorder")) in _REORDERING for scheme in schemes)
    if is_reordered and parts["{}_scale"].shape[1:] > (1,) and "{}_g_idx" not in parts:
        raise ValueError("it lacks its weight_g_idx, which the setting actorder needs")


def _fits(scheme: Settings, scale: Tensor, rows: int, width: int) -> bool:
    if (strategy := _text(scheme["strategy"])) == "tensor":
        return scale.numel() == 1
    return scale.shape == (rows, -(-width // scheme["group_size"]) if strategy == "group" else 1)


def shape_of(parts: Parts) -> tuple[int, ...]:
    return tuple(parts["{}"].shape if "{}" in parts else parts["{}_shape"].tolist())


def narrowed(parts: Parts, settings: Settings, dim: int, start: int, stop: int) -> Parts | None:
    """Views of the parts of some of a matrix's rows or columns, if they have parts of their own."""
    if "{}_g_idx" in parts or "{}_scale" not in parts or parts["{}_scale"].dim() != 2:
        return None
    if "{}" not in parts and not parts.keys() >= {"{}_packed", "{}_shape"}:
        return None
    shape, own = list(shape_of(parts)), {}
    if dim == 1 and shape[1] % _group_size(
        shape[1], parts["{}_scale"].shape[1], _schemes(settings)
    ):
        return None  # the last group is short
    for name, part in parts.items():
        if name == "{}_shape":
            own[name] = part.new_tensor(
                [stop - start if n == dim else s for n, s in enumerate(shape)]
            )
        elif part.dim() != 2 or shape[dim] % (count := part.shape[dim]):
            return None
        elif count == 1 and (dim == 1 or part.dtype != torch.int32):  # one for all
            own[name] = part
        elif start % (unit := shape[dim] // count) or stop % unit:  # a word, or a group
            return None
        else:
            own[name] = part.narrow(dim, start // unit, (stop - start) // unit)
    return own if dim == 0 or (start % 32, stop % 32) == (0, 0) else None


def _packed(parts: Parts, schemes: list[Settings]) -> tuple[Tensor, Tensor | None, int]:
    require_parts(parts, "{}_packed", "{}_shape")
    words, (rows, width) = parts["{}_packed"], parts["{}_shape"].tolist()
    zero, is_symmetric = parts.get("{}_zero_point"), not {"{}_zero_point", "{}_offset"} & {*parts}
    if zero is not None and zero.dtype == torch.int8 and not zero.any():  # early releases kept them
        is_symmetric = any(scheme.get("symmetric", True) for scheme in schemes)
    known = [s["num_bits"] for s in schemes if s.get("symmetric", True) == is_symmetric]
    widths = known if schemes else [8, 4, 2] if is_symmetric else [4, 8, 2]
    fitting = [bits for bits in widths if words.shape == (rows, -(-width * bits // 32))]
    if not fitting:
        lack = ", with no zero point," * is_symmetric
        raise ValueError(f"{list(words.shape)} words{lack} fit no scheme for [{rows}, {width}]")
    bits = fitting[0]
    if zero is not None and zero.dtype == torch.int32:
        zero = unpack_words(zero.T, bits, rows).T
    elif zero is not None:  # early releases did not pack them
        zero = zero.short() + 2 ** (bits - 1)
    return unpack_words(words, bits, width), zero, bits


def _unpacked(parts: Parts) -> tuple[Tensor, Tensor | None, int]:
    codes, zero = parts["{}"], parts.get("{}_zero_point")
    if codes.dtype != torch.int8 or codes.dim() != 2:
        raise ValueError(f"its codes are {codes.dtype} {list(codes.shape)}, not a matrix of int8")
    is_short = zero is not None and all(t.min() >= -8 and t.max() < 8 for t in (codes, zero))
    middle = 8 if is_short else 128
    zero = zero if zero is None else zero.short() + middle
    return bit_cast(codes, torch.uint8) + middle, zero, 4 if is_short else 8


def _group_size(width: int, groups: int, schemes: list[Settings]) -> int:
    sizes = [size for scheme in schemes if (size := scheme.get("group_size") or 0) > 0]
    ragged = [size for size in sizes if size < width and -(-width // size) == groups]
    even = -(-width // max(groups, 1))
    return even if even in ragged or not ragged else ragged[0]


def _joined(grids: tuple[Tensor, ...], width: int, size: int, whole: int) -> list[Tensor] | None:
    """The groups that `write` made smaller so that they divide the width, if these are such."""
    if not width > whole > size == math.gcd(width, whole):
        return None
    joined = [grid[:, :: whole // size] for grid in grids]
    again = (grid.repeat_interleave(whole // size, 1)[:, : width // size] for grid in joined)
    return joined if all(map(torch.equal, again, grids)) else None


def write(weight: QuantizedWeight, is_packed: bool) -> tuple[Parts, Scheme]:
    """Its parts, on the CPU. A weight that has an offset or a g_idx is always packed."""
    if weight.dim() == 3:
        each = [write(matrix, True) for matrix in weight]
        if len({(scheme, *parts) for parts, scheme in each}) > 1:
            each = [_write(matrix, True, with_offsets=True) for matrix in weight]
        return {n: torch.stack([parts[n] for parts, _ in each]) for n in each[0][0]}, each[0][1]
    return _write(weight, is_packed, with_offsets=False)


def _write(weight: QuantizedWeight, is_packed: bool, with_offsets: bool) -> tuple[Parts, Scheme]:
    (codes, scale, offset, _), order = codes_of(weight)
    width, bits, middle = weight.shape[1], weight.bits, 2 ** (weight.bits - 1)
    size = weight.group_size if order is not None else math.gcd(width, weight.group_size)
    codes, zero = codes.cpu().view(torch.uint8), None
    groups = torch.arange(0, width, size) // weight.group_size
    parts = {"{}_scale": (scale := scale.cpu()[:, groups])}
    if offset is None:
        codes = codes + middle
    else:
        offset = offset.cpu()[:, groups]
        zero = (-offset.float() / scale).nan_to_num_(middle).round_().clamp_(0, 2**bits - 1)
        if with_offsets or not torch.equal(-zero * scale, offset):
            parts["{}_offset"], zero = offset, None
        elif is_packed and (zero == middle).all():
            zero = None
    if order is not None:
        places = order.cpu().argsort()
        codes, parts["{}_g_idx"] = codes[:, places], (places // size).int()
    is_symmetric = zero is None and "{}_offset" not in parts
    if is_packed := is_packed or len(parts) > 1:
        parts |= {"{}_packed": pack_words(codes, bits), "{}_shape": torch.tensor(weight.shape)}
        if zero is not None:
            parts["{}_zero_point"] = pack_words(zero.to(torch.uint8).T, bits).T
    else:
        parts["{}"] = bit_cast(codes - middle, torch.int8)
        if zero is not None:
            parts["{}_zero_point"] = (zero - middle).to(torch.int8)
    is_whole_row = size == width and size not in (32, 64, 128)  # so that layers share a scheme
    scheme = Scheme(
        bits, None if is_whole_row else size, is_symmetric, is_packed, order is not None
    )
    return {name: part.contiguous() for name, part in parts.items()}, scheme


def settings_for(targets: dict[Scheme, list[str]]) -> Settings:
    """The `quantization_config` of `config.json`."""
    groups = {
        f"group_{number}": {
            "targets": patterns,
            "format": _PACKED if scheme.is_packed else _UNPACKED,
            "input_activations": None,
            "weights": {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": scheme.symmetric,
                "strategy": "group" if scheme.group_size else "channel",
                "group_size": scheme.group_size,
                **({"actorder": "group"} if scheme.is_reordered else {}),
            },
        }
        for number, (scheme, patterns) in enumerate(targets.items())
    }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }


def _text(value: Any) -> str:
    """A value of the JSON, which compressed-tensors' own classes hold as an enum."""
    return getattr(value, "value", value)
