"""DeepSpeed's `quantizer` extension, with its scales and packing.

A group's step is its range over `2**bits`, so its greatest value is clamped to the last code.
Codes are signed, an asymmetric group's offset is its middle, and of two 4-bit codes the first is
in the high half of the byte.
"""

import enum
from functools import partial

import torch
from torch import Tensor

from opdeck._utils.bits import bit_cast
from opdeck._utils.patching import Feature, require_feature
from opdeck.ops.float_quantizer import operators as floats
from opdeck.ops.quantizer import operators

from .groups import as_groups

__all__ = [
    "Asymmetric",
    "QuantizationType",
    "Symmetric",
    "dequantize",
    "dequantize_fp32",
    "dequantize_int4_to_half_experimental",
    "dequantize_int8_to_half_experimental",
    "loco_quantized_reduction",
    "loco_swizzle_quant",
    "quantize",
    "quantized_reduction",
    "swizzle_quant",
]


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType

uses_floats = False  # `install` sets it
_FLOATS = {8: (4, 3, 448.0), 4: (2, 1, 6.0)}


def _takes_floats(size: int, bits: int, kind: QuantizationType) -> bool:
    return uses_floats and QuantizationType(kind) is Symmetric and size * bits % 8 == 0


def quantize(values: Tensor, groups: int, bits: int, kind: QuantizationType) -> list[Tensor]:
    """int8 codes, and a row for each group that holds its step and, if asymmetric, its offset."""
    require_feature(Feature.ZERO_PLUS_PLUS)
    per_byte = _per_byte(bits)
    rows = as_groups(values, groups)
    if values.dim() == 0 or values.shape[-1] % per_byte:
        raise ValueError(f"the last dimension of {list(values.shape)} must fill whole bytes")
    size = rows.shape[1]
    shape = (*values.shape[:-1], values.shape[-1] // per_byte)
    if _takes_floats(size, bits, kind):
        codes, scale = floats.encode_floats(rows, None, size, *_FLOATS[bits], False)
        return [bit_cast(codes, torch.int8).view(shape), scale]
    least, greatest = operators.group_range(rows, size)
    if QuantizationType(kind) is Symmetric:
        span, offset = 2 * torch.maximum(-least, greatest), None
    else:
        span, offset = greatest - least, (greatest + least) / 2
    step = torch.where(span == 0, 1.0, span / 2**bits)
    params = step if offset is None else torch.cat([step, offset], 1)
    rows, step, offset = _on_whole_bytes(size, bits, rows, step, offset)
    half = 2 ** (bits - 1)
    codes = operators.encode(rows, step, offset, None, bits, size, -half, half - 1)
    codes = bit_cast(_swap_nibbles(codes, bits), torch.int8)
    return [codes.view(shape), params]


def _dequantize(
    dtype: torch.dtype,
    codes: Tensor,
    params: Tensor,
    groups: int,
    bits: int,
    kind: QuantizationType,
) -> Tensor:
    columns = 1 if QuantizationType(kind) is Symmetric else 2
    if params.numel() != groups * columns:
        raise ValueError(f"{groups} groups need {groups * columns} params, not {params.numel()}")
    step, *offset = params.float().reshape(groups, columns).unbind(1)
    size = codes.numel() * _per_byte(bits) // max(groups, 1)
    if _takes_floats(size, bits, kind):
        rows = bit_cast(codes, torch.uint8).reshape(groups, -1)
        values = floats.decode_floats(rows, step[:, None], size, *_FLOATS[bits], dtype)
    else:
        values = _decode(codes, step, offset[0] if offset else None, groups, bits, True, dtype)
    return values.view(*codes.shape[:-1], codes.shape[-1] * _per_byte(bits))


def _dequantize_unsigned(
    bits: int, codes: Tensor, scale: Tensor, least: Tensor, groups: int, group_size: int
) -> Tensor:
    """`code / scale + least`."""
    values = _decode(codes, 1 / scale.float(), least.float(), groups, bits, False, torch.float16)
    return values.view(groups, group_size)


dequantize = partial(_dequantize, torch.float16)
dequantize_fp32 = partial(_dequantize, torch.float32)
dequantize_int4_to_half_experimental = partial(_dequantize_unsigned, 4)
dequantize_int8_to_half_experimental = partial(_dequantize_unsigned, 8)


def swizzle_quant(
    values: Tensor,
    groups: int,
    bits: int,
    kind: QuantizationType,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    """`quantize`, flat, with the ranks' parts ordered for an all-to-all inside each node."""
    parts = _parts(values, groups, bits, pipeline_size, nodes, devices_per_node)
    return _swizzled(quantize(values.flatten(), groups, bits, kind), parts)


def loco_swizzle_quant(
    values: Tensor,
    error: Tensor,
    beta: float,
    groups: int,
    bits: int,
    kind: QuantizationType,
    *layout: int,
) -> list[Tensor]:
    parts = _parts(values, groups, bits, *layout)
    return _swizzled(_with_feedback(values.flatten(), error, beta, groups, bits, kind), parts)


def quantized_reduction(
    codes: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    """The quantized sum of the `devices_per_node` quantized tensors that lie end to end."""
    total = _dequantized_sum(codes, params, in_groups, bits, kind, devices_per_node)
    return quantize(total, out_groups, bits, kind)


def loco_quantized_reduction(
    codes: Tensor,
    params: Tensor,
    error: Tensor,
    beta: float,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    total = _dequantized_sum(codes, params, in_groups, bits, kind, devices_per_node)
    return _with_feedback(total, error, beta, out_groups, bits, kind)


def _with_feedback(
    values: Tensor, error: Tensor, beta: float, groups: int, bits: int, kind: QuantizationType
) -> list[Tensor]:
    """LoCo: `error` is a running mean of what was lost, and is added to the next values."""
    if error.numel() != values.numel():
        raise ValueError(f"{values.numel()} values need as many errors, not {error.numel()}")
    earlier = error.float().reshape(values.shape)
    wanted = values.detach().float() + earlier
    quantized = quantize(wanted, groups, bits, kind)
    lost = wanted - dequantize_fp32(quantized[0], quantized[1], groups, bits, kind)
    error.copy_(lost.lerp_(earlier, beta).view(error.shape))
    return quantized


def _parts(
    values: Tensor, groups: int, bits: int, stages: int, nodes: int, devices_per_node: int
) -> tuple[int, ...]:
    parts, count = (nodes, devices_per_node, stages), nodes * devices_per_node * stages
    if min(parts) < 1 or groups % count or values.numel() % (count * _per_byte(bits)):
        raise ValueError(
            f"{values.numel()} values in {groups} groups cannot be split evenly over {nodes} "
            f"nodes, {devices_per_node} devices a node and {stages} pipeline stages"
        )
    return parts


def _swizzled(quantized: list[Tensor], parts: tuple[int, ...]) -> list[Tensor]:
    codes, params = (tensor.view(*parts, -1).permute(2, 1, 0, 3).flatten() for tensor in quantized)
    return [codes, params.view(quantized[1].shape)]


def _dequantized_sum(
    codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType, devices: int
) -> Tensor:
    if devices < 1 or groups % devices or codes.shape[-1] % devices:
        raise ValueError(
            f"codes of shape {list(codes.shape)} in {groups} groups cannot have come from "
            f"{devices} devices"
        )
    values = dequantize_fp32(codes, params, groups, bits, kind)
    return values.view(devices, -1).sum(0).view(*codes.shape[:-1], -1)


def _decode(
    codes: Tensor,
    step: Tensor,
    offset: Tensor | None,
    groups: int,
    bits: int,
    signed: bool,
    dtype: torch.dtype,
) -> Tensor:
    if codes.dtype not in (torch.int8, torch.uint8):
        raise TypeError(f"codes must be int8 or uint8, not {codes.dtype}")
    count = codes.numel() * _per_byte(bits)
    if groups < 1 or count % groups or step.numel() != groups:
        raise ValueError(f"{count} values and {step.numel()} scales do not make {groups} groups")
    size = count // groups
    packed = _swap_nibbles(bit_cast(codes, torch.uint8), bits)
    rows, step, offset = _on_whole_bytes(size, bits, packed, step, offset)
    width = count // len(rows)
    return operators.dequantize(rows, step, offset, bits, size, width, signed, dtype)


def _per_byte(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"DeepSpeed's packed formats have 4 or 8 bits, not {bits}")
    return 8 // bits


def _swap_nibbles(codes: Tensor, bits: int) -> Tensor:
    """Between opdeck's order of 4-bit codes in a byte and DeepSpeed's, either way."""
    return (codes << 4).bitwise_or_(codes >> 4) if bits == 4 else codes


def _on_whole_bytes(
    size: int, bits: int, data: Tensor, step: Tensor, offset: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Reshapes to a row per group, or to one row if groups end inside a byte: kernels pad rows."""
    rows = 1 if size * bits % 8 else step.numel()
    data, step = data.reshape(rows, -1), step.reshape(rows, -1)
    return data, step, None if offset is None else offset.reshape(rows, -1)
