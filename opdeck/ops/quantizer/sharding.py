"""The quantizer on DTensors: a dimension stays sharded wherever no group crosses a shard."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist  # its `tensor` is there once any DTensor is

from opdeck.op_builder.sharding import leading_shards


def between_groups(args: Any, bits: int | None = None) -> Iterator[Any]:
    for shard in _shards(args.x, args.x.shape[-1], args.group_size, bits):
        yield {"x": shard}, shard


def dequantize(operator: Any, codes: Any, step: Any, offset: Any, *rest: Any) -> Tensor:
    """The operator is told the width, so a rank that holds a part of each row calls it itself."""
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


def seed_for_shards(seed: Tensor, x: Any, group_size: int, bits: int | None) -> Tensor:
    """A seed that is the same on ranks that will hold the same values, and differs elsewhere."""
    kept = _shards(x, x.shape[-1], group_size, bits)
    copies = [
        dist.tensor.Shard(0) if placement in kept else dist.tensor.Replicate()
        for placement in x.placements
    ]
    seed = dist.tensor.DTensor.from_local(seed, x.device_mesh, copies, run_check=True).to_local()
    # Ranks that were seeded alike must not round all shards alike.
    seed = torch.stack([seed[0], seed[1] ^ _position(x, kept)])
    return dist.tensor.DTensor.from_local(
        seed, x.device_mesh, [dist.tensor.Replicate()] * len(copies)
    )


def _shards(x: Any, width: int, group_size: int, bits: int | None = None) -> list[Any]:
    """The placements that rows of `width` can keep. With `bits`, as packed codes and scales."""
    widths = _widths(x, width)
    aligned = True
    for unit in (group_size, 8 // bits) if bits else (group_size,):
        aligned &= all(edge % unit == 0 or edge == width for edge in accumulate(widths))
        if bits:  # the local outputs must also be the pieces that DTensor expects
            aligned &= [-(-n // unit) for n in widths] == _widths(x, -(-width // unit))
    return [*leading_shards(x), *([dist.tensor.Shard(x.ndim - 1)] if aligned else [])]


def _widths(x: Any, width: int) -> list[int]:
    """The pieces into which x's placements would shard a last dimension of `width`."""
    widths = [width]
    for count, placement in zip(x.device_mesh.shape, x.placements, strict=True):
        if placement == dist.tensor.Shard(x.ndim - 1):
            steps = [(n, -(-n // count)) for n in widths]
            widths = [max(0, min(step, n - i * step)) for n, step in steps for i in range(count)]
    return widths


def _position(x: Any, among: list[Any]) -> int:
    """This rank's number, counting only the mesh dimensions that have one of these placements."""
    mesh, position = x.device_mesh, 0
    for count, index, placement in zip(
        mesh.shape, mesh.get_coordinate(), x.placements, strict=True
    ):
        if placement in among:
            position = position * count + index
    return position
