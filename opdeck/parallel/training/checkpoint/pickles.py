"""What `torch.distributed.checkpoint` cannot hold: quantized shards, and each rank's own state.

A rank pickles these one after another into a file, so that any rank can read just one of them.
"""

import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.spec import Ranges, join, take_shard
from opdeck.parallel.shards.state import group_of, quantized_dim, shard_specs_of
from opdeck.quantization.weight import QuantizedWeight, as_weight

from .format import PickleLocation, StoredWeight, stored_name

_SMALLEST_GROUP = 32


class QuantizedShard(NamedTuple):
    """This rank's part of a quantized weight. One that is not sharded has every row."""

    parameter: Tensor
    weight: QuantizedWeight
    shape: tuple[int, ...]  # of the whole weight
    dim: int
    ranges: Ranges


def quantized_shards(model: nn.Module) -> dict[str, QuantizedShard]:
    """This rank's quantized shards by stored name. A tied weight appears once."""
    shards, group = {}, group_of(model)
    for name, parameter in model.named_parameters():
        if isinstance(weight := local_shard(parameter), QuantizedWeight):
            path, _, key = name.rpartition(".")
            module, shape = model.get_submodule(path), list(weight.shape)
            dim = 0
            ranges: Ranges = ((0, shape[0]),)
            if group is not None and (spec := shard_specs_of(module).get(key)) is not None:
                dim, ranges = quantized_dim(module, spec), spec.held[group.rank]
                shape[dim] = spec.size
            shards[stored_name(name)] = QuantizedShard(parameter, weight, tuple(shape), dim, ranges)
    return shards


def write_pickles(path: Path, values: list[object]) -> list[PickleLocation]:
    places = []
    with path.open("wb") as file:
        for value in values:
            data = io.BytesIO()
            torch.save(value, data)
            places.append((path.name, file.tell(), file.write(data.getbuffer())))
        file.flush()
        os.fsync(file.fileno())
    return places


def read_pickle(folder: Path, place: PickleLocation) -> Any:
    name, offset, length = place
    with (folder / name).open("rb") as file:
        file.seek(offset)
        # A module's extra state may be any object, as in torch's own files.
        return torch.load(io.BytesIO(file.read(length)), map_location="cpu", weights_only=False)


def read_shard(folder: Path, own: QuantizedShard, stored: StoredWeight) -> Tensor:
    """Builds this rank's shard from the stored ones, which may be for another number of ranks."""
    dim, places = stored["dim"], stored["places"]
    if dim == own.dim and own.ranges in places:
        values = read_pickle(folder, places[own.ranges])
    else:
        shards = [read_pickle(folder, place) for place in places.values()]
        whole = join(shards, dim, tuple(places)) if len(shards) > 1 else shards[0]
        is_sharded = own.weight.shape != own.shape
        values = take_shard(whole, own.dim, own.ranges) if is_sharded else whole
    if isinstance(values, QuantizedWeight):
        values = as_weight(values, own.weight.dtype)
    if not isinstance(values, QuantizedWeight):  # a shard ends inside a block of codes
        values = QuantizedWeight.from_float(values.to(own.weight.dtype), 8, _SMALLEST_GROUP)
    return values
