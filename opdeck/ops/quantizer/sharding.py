"""The quantizer on DTensors: a dimension stays sharded wherever no group crosses a shard."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch import distributed as dist  # its `tensor` is there once any DTensor is

from opdeck.op_builder import Operator
from opdeck.op_builder.sharding import Placements, leading_shards

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def between_groups(args: SimpleNamespace, bits: int | None = None) -> Iterator[Placements]:
    for shard in _shards(args.x, args.x.shape[-1], args.group_size, bits):
        yield {"x": shard}, shard


def dequantize(
    operator: Operator, codes: DTensor, step: DTensor, offset: DTensor | None, *rest: Any
) -> Tensor:
    """The width is an argument, so rows that are sharded need a local call with the local width."""
    bits, group_size, width, signed, dtype = rest
    mesh, placements, last = codes.device_mesh, codes.placements, dist.tensor.Shard(codes.ndim - 1)
    parts = [codes, step, offset]
    if last not in placements or last not in _shards(codes, width, group_size, bits):
        return operator(*parts, *rest)
    parts = [part if part is None else part.redistribute(mesh, placements) for part in parts]
    local_width = _widths(codes, width)[_position(codes, [last])]
    local = [part if part is None else part.to_local() for part in parts]
    values = operator(*local, bits, group_size, local_width, signed, dtype)
    whole = torch.empty((*codes.shape[:-1], width), device="meta")
    return dist.tensor.DTensor.from_local(
        values, mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def seed_for_shards(seed: Tensor, x: DTensor, group_size: int, bits: int | None) -> Tensor:
    """A seed that is the same on ranks that will hold the same values, and differs elsewhere."""
    kept = _shards(x, x.shape[-1], group_size, bits)
    placements = [
        dist.tensor.Shard(0) if placement in kept else dist.tensor.Replicate()
        for placement in x.placements
    ]
    shared = dist.tensor.DTensor.from_local(seed, x.device_mesh, placements, run_check=True)
    seed = shared.to_local()
    # Ranks that were seeded alike must not round all shards alike.
    seed = torch.stack([seed[0], seed[1] ^ _position(x, kept)])
    return dist.tensor.DTensor.from_local(
        seed, x.device_mesh, [dist.tensor.Replicate()] * len(placements)
    )


def _shards(x: DTensor, width: int, group_size: int, bits: int | None = None) -> list[Placement]:
    """The placements that rows of `width` can keep. With `bits`, as packed codes and scales."""
    widths = _widths(x, width)
    aligned = True
    for unit in (group_size, 8 // bits) if bits else (group_size,):
        aligned &= all(edge % unit == 0 or edge == width for edge in accumulate(widths))
        if bits:  # the local outputs must also be the pieces that DTensor expects
            aligned &= [-(-n // unit) for n in widths] == _widths(x, -(-width // unit))
    return [*leading_shards(x), *([dist.tensor.Shard(x.ndim - 1)] if aligned else [])]


def _widths(x: DTensor, width: int) -> list[int]:
    """The pieces into which x's placements would shard a last dimension of `width`."""
    widths = [width]
    for count, placement in zip(x.device_mesh.shape, x.placements, strict=True):
        if placement == dist.tensor.Shard(x.ndim - 1):
            steps = [(n, -(-n // count)) for n in widths]
            widths = [max(0, min(step, n - i * step)) for n, step in steps for i in range(count)]
    return widths


def _position(x: DTensor, among: list[Placement]) -> int:
    """This rank's number, counting only the mesh dimensions that have one of these placements."""
    mesh, position = x.device_mesh, 0
    coordinate = mesh.get_coordinate() or ()
    for count, index, placement in zip(mesh.shape, coordinate, x.placements, strict=True):
        if placement in among:
            position = position * count + index
    return position
