"""Puts changes that are smaller than a step into a quantized weight."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from opdeck._utils.bits import bit_cast
from opdeck.ops.linear.layout import Codes
from opdeck.quantization.packed_tensor import Role, has_codes
from opdeck.quantization.weight import QuantizedWeight, from_codes, from_matrix

from .fitting import choose_layout

_GROUP_SIZE = 64


def with_small_changes(weight: QuantizedWeight, values: Tensor) -> Tensor:
    """`values` in int8, whatever `weight` has: int4 would lose an adapter in its own error.

    The nearest code would mostly be the old one. So a value goes up or down at random, and is right
    on average. The result depends on nothing but the arguments.
    """
    if not values.isfinite().all():
        raise ValueError("the merged weight holds a NaN or an infinity")
    size = weight.group_size if weight.bits == 8 and weight.packing != "reordered" else _GROUP_SIZE
    layout = choose_layout(values.shape[-2], values.shape[-1], 8, size)
    # Under one seed, the same places would round up in every merge, and the rest in none.
    generator = torch.Generator().manual_seed(checksum(values))
    matrices = []
    for matrix in values.reshape(-1, *layout[:2]):
        groups = layout.to_groups(matrix.float())
        scale = groups.abs().amax(-1, keepdim=True) / 127
        noise = torch.rand(groups.shape, generator=generator, device="cpu").to(groups.device)
        codes = (groups / scale).nan_to_num_().add_(noise).floor_().clamp_(-127, 127)
        codes = layout.from_groups(codes).to(torch.int8)
        matrices.append(from_codes(Codes(codes, scale[..., 0], None), layout, weight.dtype))
    return torch.stack(matrices) if values.dim() == 3 else matrices[0]  # type: ignore[arg-type]


def checksum(values: Tensor) -> int:
    """Of their fp32 bits, weighted by row and by column."""
    bits = bit_cast(values.float().contiguous(), torch.int32).flatten(0, -2)
    sums = torch.cat([bits.sum(0), bits.sum(1)]).tolist()
    return hash(tuple(sums)) % 2**32


@contextlib.contextmanager
def keeping_small_changes(module: nn.Module, name: str) -> Iterator[None]:
    """What is written to that weight meanwhile goes through `with_small_changes`. A weight that is
    only read costs nothing."""
    parameters = module._parameters
    weight = parameters.get(name)
    if type(weight) is not QuantizedWeight or weight.role is Role.COPY or weight.is_meta:
        yield
        return
    draft = nn.Parameter(from_matrix(weight.matrix, weight.dtype))
    draft.role = Role.COPY  # type: ignore[attr-defined]
    parameters[name] = draft
    try:
        yield
    finally:
        written, parameters[name] = parameters[name], weight
    if not has_codes(written):
        weight.data = with_small_changes(weight, torch.empty_like(written).copy_(written.detach()))
    elif written.packed is not weight.packed:
        weight.data = written
