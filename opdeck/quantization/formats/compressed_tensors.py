"""compressed-tensors' integer layouts, in which opdeck also saves its own folders.

A weight is `(code - zero_point) * scale`. With `{}` for the parameter's name::

    {}_packed      int32 [outputs, inputs * bits / 32], in the format pack-quantized
    {}_shape       the weight's shape, beside packed codes
    {}             int8 [outputs, inputs], in the format naive-quantized
    {}_scale       float [outputs, groups]
    {}_zero_point  absent if symmetric; packed along the outputs beside packed codes
    {}_g_idx       the group of each input, with act-order

opdeck packs linear layers and experts. It leaves embeddings unpacked, since transformers cannot
load packed ones, and stores only the scales of a tied head. It adds `{}_offset` for groups that
have no integer zero point, and the tensors of compact_parts.py.

In this layout the group size must divide a layer's width. Where opdeck's does not ("ragged"
groups), each group is stored as several smaller ones with the same scale, which are merged on
loading.
"""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, UNIT_COLUMNS, Scales
from opdeck.quantization.weight import QuantizedWeight, codes_of

from . import compact_parts
from .codes import (
    check_grid,
    column_order,
    from_offsets,
    from_zero_points,
    in_first_exact,
    pack_words,
    require_parts,
    unpack_words,
)
from .compact_parts import Form
from .format import Parts, Settings
from .settings import refuse_unknown

METHOD = "compressed-tensors"
_OUR_PARTS = ("{}_offset", *compact_parts.PARTS)
PARTS = ("{}", "{}_packed", "{}_scale", "{}_zero_point", "{}_shape", "{}_g_idx", *_OUR_PARTS)
_BITS = (2, 4, 5, 6, 8)
_FORM = "opdeck_form"  # in the settings of one weight, and never in a file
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
    """The settings of one entry in `config_groups`."""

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
            _targets(group, "")
        except re.error as error:
            raise ValueError(f"a target of {name} is no regular expression: {error}") from None


def _check_weights(weights: Settings, format: str) -> None:
    kind, strategy = _text(weights.get("type", "int")), _text(weights.get("strategy"))
    if (
        format not in (_PACKED, _UNPACKED, "int-quantized")
        or kind != "int"
        or weights.get("num_bits") not in _BITS
        or strategy not in ("group", "channel", "tensor")
    ):
        raise ValueError(
            "opdeck reads compressed-tensors' 2, 4, 5, 6 and 8-bit integers by group, channel or "
            f"tensor, not {format} {kind}{weights.get('num_bits')} by {strategy}"
        )
    refuse_unknown(weights, _OF_WEIGHTS, "the weights'")
    size, order = weights.get("group_size"), _text(weights.get("actorder"))
    if strategy == "group" and (type(size) is not int or size <= 0):
        raise ValueError(f"its setting group_size must be positive, not {size!r}")
    if order not in (None, False, "weight", "static", *_REORDERING):
        raise ValueError(f"opdeck does not apply compressed-tensors' actorder {order!r}")


def settings_of(module: str, settings: Settings) -> Settings:
    """The settings with only the config groups that target this module, if any does."""
    groups = (settings.get("config_groups") or {}).items()
    own = {name: group for name, group in groups if _targets(group, module)}
    return settings | {"config_groups": own} if own else settings


def with_form(settings: Settings, form: Form | None) -> Settings:
    """Settings with which `read` restores one weight to the compact packing `form`."""
    return {**settings, _FORM: None if form is None or compact_parts.obstacle_of(form) else form}


def _targets(group: Settings, module: str) -> bool:
    """Whether one of the config group's targets matches the module's name."""
    return any(
        re.match(target.removeprefix("re:"), module)
        if target.startswith("re:")
        else target == module
        for target in group.get("targets") or ()
    )


def read(parts: Parts, settings: Settings) -> QuantizedWeight:
    """The weight of these parts. Their shapes tell which of the settings' schemes it has.

    A weight that opdeck wrote can also be read without any scheme.
    """
    if "opdeck" not in settings and (ours := [name for name in _OUR_PARTS if name in parts]):
        raise ValueError(
            f"it has a {ours[0].format('weight')}, which is no part of compressed-tensors"
        )
    if parts.keys() & {"{}_tiles", "{}_scheme"}:
        return compact_parts.read_tiles(parts)
    require_parts(parts, "{}_scale")
    if parts["{}_scale"].dim() == 3:  # a stack of experts
        weights: list[Tensor] = []
        for expert in range(len(parts["{}_scale"])):
            weights.append(read({name: part[expert] for name, part in parts.items()}, settings))
        return torch.stack(weights)  # type: ignore[return-value]
    return _read_matrix(parts, settings)


def _read_matrix(parts: Parts, settings: Settings) -> QuantizedWeight:
    schemes, form = _schemes(settings), settings.get(_FORM)
    if "{}_g_idx" in parts and parts["{}_g_idx"].max() < 0:  # it is -1 until it is used
        parts = {name: part for name, part in parts.items() if name != "{}_g_idx"}
    _check_parts(parts, schemes)
    if form and (parts["{}_scale"].dtype != compact_parts.scale_dtype(form) or "{}_g_idx" in parts):
        form = None  # these parts do not come from such a weight
    codes, zero, bits = _unpacked(parts, form) if "{}" in parts else _packed(parts, schemes, form)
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
    ragged = sorted(settings.get("opdeck", {}).get("ragged_group_sizes", ()), reverse=True)
    for whole in [form.group_size] if form else ragged:
        if (merged := _merged_groups((scale, shift), width, size, whole)) is not None:
            (scale, shift), size = merged, whole
            break
    layout = Layout(rows, width, bits, size)
    if "{}_offset" in parts:
        return from_offsets(codes, scale, shift, layout, order)
    if form:
        check_grid(scale, layout)
        check_grid(shift, layout)
        own, units = SCHEMES[form.packing], parts.get("{}_units")
        wanted = [own, own._replace(scales=Scales.FLOAT32)]  # a shard may start between units
        if (weight := in_first_exact(wanted, codes, scale, shift, layout, units)) is not None:
            return weight
    # Tiles are saved with bf16 or fp32 scales, and come back as they were.
    were_tiles = "opdeck" in settings and scale.dtype != torch.float16
    return from_zero_points(codes, scale, shift, layout, order, prefers_tiles=were_tiles)


def _schemes(settings: Settings) -> list[Settings]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _check_parts(parts: Parts, schemes: list[Settings]) -> None:
    """Raises if two parts conflict, or if one is missing that every scheme needs."""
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
    if "{}_tiles" in parts:
        return compact_parts.matrix_in(parts).shape
    return tuple(parts["{}"].shape if "{}" in parts else parts["{}_shape"].tolist())


def narrowed(parts: Parts, settings: Settings, dim: int, start: int, stop: int) -> Parts | None:
    """Views of the parts that hold a range of rows (`dim` 0) or columns (`dim` 1).

    None if the range would split a group or a word. The caller must then read the whole weight.
    """
    if "{}_tiles" in parts:
        return compact_parts.narrowed_tiles(parts, dim, start, stop)
    if "{}_g_idx" in parts or "{}_scale" not in parts or parts["{}_scale"].dim() != 2:
        return None
    if "{}" not in parts and not parts.keys() >= {"{}_packed", "{}_shape"}:
        return None
    shape, own = list(shape_of(parts)), {}
    if dim == 1:
        width, form = shape[1], settings.get(_FORM)
        if width % _group_size(width, parts["{}_scale"].shape[1], _schemes(settings)):
            return None  # the last group is short
        if form and any(edge % form.group_size for edge in (width, start, stop)):
            return None
        if start % 32 or stop % 32:
            return None
    for name, part in parts.items():
        packed_dim = 1 if name == "{}_packed" else 0
        if name == "{}_shape":
            own[name] = part.new_tensor(
                [stop - start if n == dim else s for n, s in enumerate(shape)]
            )
        elif name == "{}_units" and dim == 1:  # `read` uses them only if they still fit
            own[name] = part[:, start // UNIT_COLUMNS : -(-stop // UNIT_COLUMNS)]
        elif part.dtype == torch.int32 and part.dim() == 2 and dim == packed_dim:
            # With fewer codes, or a last word that is not full, the words do not show their bits.
            bits, spare = divmod(32 * part.shape[dim], shape[dim])
            if shape[dim] < 32 or spare or start * bits % 32 or stop * bits % 32:
                return None
            own[name] = part.narrow(dim, start * bits // 32, (stop - start) * bits // 32)
        elif part.dim() < 2 or shape[dim] % (count := part.shape[dim]):
            return None
        elif count == 1:  # one value for the whole dimension
            own[name] = part
        elif start % (unit := shape[dim] // count) or stop % unit:  # inside a group
            return None
        else:
            own[name] = part.narrow(dim, start // unit, (stop - start) // unit)
    return own


def _packed(
    parts: Parts, schemes: list[Settings], form: Form | None
) -> tuple[Tensor, Tensor | None, int]:
    """The unsigned codes, the zero points and the bits, from the format pack-quantized."""
    require_parts(parts, "{}_packed", "{}_shape")
    words, (rows, width) = parts["{}_packed"], parts["{}_shape"].tolist()
    zero, is_symmetric = parts.get("{}_zero_point"), not {"{}_zero_point", "{}_offset"} & {*parts}
    if zero is not None and zero.dtype == torch.int8 and not zero.any():  # from an early release
        is_symmetric = any(scheme.get("symmetric", True) for scheme in schemes)
    if schemes:
        candidates = [s["num_bits"] for s in schemes if s.get("symmetric", True) == is_symmetric]
    else:  # the likeliest first, since several fit a narrow matrix
        candidates = [8, 4, 2, 5, 6] if is_symmetric else [4, 8, 2, 5, 6]
    if form:
        candidates.insert(0, form.bits)
    fitting = [bits for bits in candidates if words.shape == (rows, -(-width * bits // 32))]
    if not fitting:
        lack = ", with no zero point," if is_symmetric else ""
        raise ValueError(f"{list(words.shape)} words{lack} fit no scheme for [{rows}, {width}]")
    bits = fitting[0]
    if zero is not None and zero.dtype == torch.int32:
        zero = unpack_words(zero.T, bits, rows).T
    elif zero is not None:  # compressed-tensors' early releases did not pack them
        zero = zero.short() + 2 ** (bits - 1)
    return unpack_words(words, bits, width), zero, bits


def _unpacked(parts: Parts, form: Form | None) -> tuple[Tensor, Tensor | None, int]:
    """The unsigned codes, the zero points and the bits, from a matrix of int8."""
    codes, zero = parts["{}"], parts.get("{}_zero_point")
    if codes.dtype != torch.int8 or codes.dim() != 2:
        raise ValueError(f"its codes are {codes.dtype} {list(codes.shape)}, not a matrix of int8")
    bits = 8 if zero is None else 4
    if form:
        bits = form.bits
    middle, held = 2 ** (bits - 1), [codes] if zero is None else [codes, zero]
    if bits < 8 and not all(t.min() >= -middle and t.max() < middle for t in held):
        bits, middle = 8, 128
    zero = zero if zero is None else zero.short() + middle
    return bit_cast(codes, torch.uint8) + middle, zero, bits


def _group_size(width: int, groups: int, schemes: list[Settings]) -> int:
    sizes = [size for scheme in schemes if (size := scheme.get("group_size") or 0) > 0]
    ragged = [size for size in sizes if size < width and -(-width // size) == groups]
    even = -(-width // max(groups, 1))
    return even if even in ragged or not ragged else ragged[0]


def _merged_groups(
    grids: tuple[Tensor, ...], width: int, size: int, whole: int
) -> list[Tensor] | None:
    """Undoes `write`'s split of groups of `whole` into groups of `size`. None if there was none."""
    if not width > whole > size == math.gcd(width, whole):
        return None
    merged = [grid[:, :: whole // size] for grid in grids]
    again = (grid.repeat_interleave(whole // size, 1)[:, : width // size] for grid in merged)
    return merged if all(map(torch.equal, again, grids)) else None


def write(
    weight: QuantizedWeight, is_packed: bool, *, as_tiles: bool = False, is_expert: bool = False
) -> tuple[Parts, Scheme]:
    """The weight's parts on the CPU, and its scheme.

    A weight that has an offset or a `g_idx` is always packed. `as_tiles` is for a folder that only
    opdeck can open. `is_expert` makes all the experts of a layer get the same set of parts.
    """
    form = compact_parts.form_of(weight)
    if form and (as_tiles or compact_parts.obstacle_of(form)):
        scheme = Scheme(weight.bits, weight.group_size, weight.symmetric, True, False)
        return compact_parts.write_tiles(weight), scheme
    if weight.dim() == 3:
        each = [write(matrix, True, is_expert=True) for matrix in weight]
        if len({(scheme, *parts) for parts, scheme in each}) > 1:
            each = [_write(matrix, True, with_offsets=True) for matrix in weight]
        return {n: torch.stack([parts[n] for parts, _ in each]) for n in each[0][0]}, each[0][1]
    return _write(weight, is_packed, with_units=is_expert)


def _write(
    weight: QuantizedWeight, is_packed: bool, with_offsets: bool = False, with_units: bool = False
) -> tuple[Parts, Scheme]:
    (own, order), form = codes_of(weight), compact_parts.form_of(weight)
    width, bits, middle = weight.shape[1], weight.bits, 2 ** (weight.bits - 1)
    size = weight.group_size if order is not None else math.gcd(width, weight.group_size)
    codes, zero = own.values.cpu().view(torch.uint8), None
    groups = torch.arange(0, width, size) // weight.group_size
    scale = own.scale.cpu()[:, groups]
    parts = {"{}_scale": scale.to(compact_parts.scale_dtype(form)) if form else scale}
    if own.offset is None:
        codes = codes + middle
    else:
        offset = own.offset.cpu()[:, groups]
        # A compact group whose scale is zero has the zero point 0.
        zero = (-offset.float() / scale).nan_to_num_(0 if form else middle)
        zero = zero.round_().clamp_(0, 2**bits - 1)
        if with_offsets or not torch.equal(-zero * scale, offset):
            if form:
                raise ValueError(f"a zero point of {weight} lies beyond its codes")
            parts["{}_offset"], zero = offset, None
        elif is_packed and not form and (zero == middle).all():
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
    if own.units is not None and (
        with_units or not compact_parts.can_find_units(own, weight.code_layout)
    ):
        parts["{}_units"] = own.units.cpu()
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
    """The plain value of a setting, which compressed-tensors' own classes hold as an enum."""
    return getattr(value, "value", value)
