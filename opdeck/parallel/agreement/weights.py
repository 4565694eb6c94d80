"""Checks that all ranks start from the same weights."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import has_values, is_dtensor
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.state import shard_specs_of

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def digest_of(tensors: Iterable[Tensor]) -> int:
    return zlib.crc32(repr([(t.shape, t.dtype, _sums(t)) for t in tensors]).encode())


def broadcast_replicated(model: nn.Module, group: TensorParallelGroup) -> None:
    """Gives all ranks rank 0's values of unsharded parameters and buffers, such as a new head's."""
    places: dict[Tensor, list[tuple[dict[str, Any], str]]] = {}
    table: dict[str, Any]
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and _is_plain(tensor) and name not in shard_specs_of(module):
                    places.setdefault(tensor, []).append((table, name))
    shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in places]).encode())
    require_the_same(shapes, group)
    if not places:
        return
    by_rank = group.exchange([digest_of([tensor]) for tensor in places])
    for tensor, *digests in zip(places, *by_rank, strict=True):
        if len(set(digests)) > 1:
            values = group.broadcast(tensor)
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            for table, name in places[tensor]:
                table[name] = values


def require_the_same(digest: int, group: TensorParallelGroup) -> None:
    """Raises unless all ranks have the same digest. Shards of different models must not mix."""
    if any(other != [digest] for other in group.exchange([digest])):
        raise ValueError(
            "the ranks hold different models or policies: load the same checkpoint on each, "
            "or call torch.manual_seed with the same seed before building the model"
        )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not is_dtensor(tensor)
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and has_values(tensor)


def _sums(tensor: Tensor) -> list[int]:
    """Each row's bits, summed on the tensor's device. A changed value or moved row shows."""
    if not _is_plain(tensor) or not tensor.numel():
        return []
    rows = torch.atleast_2d(tensor.detach()).flatten(1).contiguous().view(torch.uint8)
    size = next(n for n in _WORDS if rows.shape[1] % n == 0 and rows.storage_offset() % n == 0)
    words = rows.view(_WORDS[size])
    return words.sum(1, dtype=words.dtype).tolist()
