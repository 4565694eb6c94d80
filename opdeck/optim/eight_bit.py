"""Creates 8-bit moments, and converts between them and float moments.

`ops/_common/optimizers/blocks.py` describes the format. A DTensor's blocks run over each rank's own
shard. Its offsets have one leading dimension for each mesh dimension that shards it, so a
checkpoint of them loads only with the same sharding.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from opdeck._utils.tensors import is_dtensor, on_huge_pages
from opdeck._utils.torch_internals import local_tensor
from opdeck.ops._common.optimizers import blocks
from opdeck.ops._common.optimizers.rule import Moment, Rule

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

OFFSETS = "offsets"


def key_of(moment: Moment) -> str:
    return f"{moment.key}_codes"


@torch.no_grad()
def encoded(
    rule: Rule, state: dict[str, Tensor], param: Tensor, keys: list[str], start: float
) -> dict[str, Tensor]:
    """`state` with 8-bit moments, which are converted from its float moments if it has any."""
    if param.is_complex():
        raise RuntimeError("opdeck: state_bits=8 does not support complex parameters")
    offsets = state[OFFSETS].clone() if OFFSETS in state else _new_offsets(param, len(rule.moments))
    for n, moment in enumerate(rule.moments):
        floats, key = state.pop(moment.key, None), key_of(moment)
        if key in keys and key not in state:
            fresh = torch.empty_like(
                param, dtype=torch.uint8, memory_format=torch.contiguous_format
            )
            state[key] = on_huge_pages(fresh).zero_()
            if floats is not None or start:
                values = local_of(torch.full_like(param, start) if floats is None else floats)
                codes, own = blocks.encode(values, moment.is_signed, state["step"])
                local_of(state[key]).copy_(codes)
                own_offsets(offsets, param)[:, n] = own
    return {**state, OFFSETS: offsets}


@torch.no_grad()
def decoded(rule: Rule, state: dict[str, Tensor], param: Tensor) -> dict[str, Tensor]:
    """`state` with its 8-bit moments converted to floats."""
    offsets = own_offsets(state.pop(OFFSETS), param)
    for n, moment in enumerate(rule.moments):
        if (codes := state.pop(key_of(moment), None)) is not None:
            floats = state[moment.key] = torch.empty_like(
                param, dtype=torch.promote_types(param.dtype, torch.float32)
            )
            local_of(floats).copy_(blocks.decode(local_of(codes), offsets[:, n], moment.is_signed))
    return state


def check_version(state_dict: StateDict) -> None:
    for state in state_dict["state"].values():
        if OFFSETS in state and not blocks.is_readable(local_of(state[OFFSETS])):
            raise ValueError(
                "opdeck: these 8-bit moments are damaged or from a later release: this one reads "
                "versions 1 and 2"
            )


def own_offsets(offsets: Tensor, param: Tensor) -> Tensor:
    """The offsets of this rank's shard, as `[blocks, moments]`."""
    if not is_dtensor(param):
        return offsets
    return local_of(offsets).flatten(0, -2)[: blocks.count(local_of(param).numel())]


def sharded_like(offsets: Tensor, param: "DTensor") -> Tensor:
    """A checkpoint's offsets as a DTensor, since it may hold them as one full tensor."""
    from torch.distributed.tensor import distribute_tensor

    like = _new_sharded_offsets(param, offsets.shape[-1])
    if offsets.shape != like.shape:
        raise ValueError(
            "opdeck: 8-bit moments load only with the sharding that they were saved with"
        )
    if is_dtensor(offsets):
        return offsets
    return distribute_tensor(offsets, like.device_mesh, like.placements, src_data_rank=None)


def _new_offsets(param: Tensor, moments: int) -> Tensor:
    if is_dtensor(param):
        return _new_sharded_offsets(param, moments)
    return param.new_zeros(blocks.count(param.numel()), moments, dtype=torch.int16)


def _new_sharded_offsets(param: "DTensor", moments: int) -> "DTensor":
    from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

    largest, placements, sharded_dims = list(param.shape), list[Placement](), 0
    for size, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if placement.is_replicate():
            placements.append(Replicate())
        else:
            placements.append(Shard(sharded_dims))
            sharded_dims += 1
            dim = placement.dim  # type: ignore[attr-defined]  # a strided shard is no Shard
            largest[dim] = -(-largest[dim] // size)
    shape = (*[1] * sharded_dims, blocks.count(math.prod(largest)), moments)
    own = local_of(param).new_zeros(shape, dtype=torch.int16)
    return DTensor.from_local(own, param.device_mesh, placements)


def local_of(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    local = local_tensor(tensor)
    return local.wait() if hasattr(local, "wait") else local  # a collective may be under way
