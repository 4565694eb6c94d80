"""The state dict of inference tables: plain integer tensors, so that any serializer keeps it.

`ENTRIES` lists the keys. The row format and `table_starts` are part of version 1 too.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values
from opdeck.embeddings.plan import POOLINGS, Plan
from opdeck.ops.embedding import EmbeddingTable

from .memory import byte_pieces

VERSION = 1
_OUTPUT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # stored by position
_DESCRIPTION = ("version", "tables", "feature_table_map", "settings")
_CONTENTS = ("remapping", "weights")
# Each entry's dtype and shape; None is any size.
ENTRIES: dict[str, tuple[torch.dtype, tuple[int | None, ...]]] = {
    "version": (torch.int64, (1,)),
    "tables": (torch.int64, (None, 4)),  # rows, width, bits, the remapping's length or -1
    "feature_table_map": (torch.int64, (None,)),
    "settings": (torch.int64, (2,)),  # pooling, output dtype
    "checksums": (torch.int64, (2,)),  # CRC-32 of the description, and of the contents
    "remapping": (torch.int32, (None,)),
    "weights": (torch.uint8, (None,)),
}


def pack(plan: Plan, dtype: torch.dtype, remapping: Tensor, weights: Tensor) -> dict[str, Tensor]:
    description = (
        [VERSION],
        [[*table, size] for table, size in zip(plan.tables, plan.remap_sizes, strict=True)],
        plan.feature_table_map,
        [POOLINGS.index(plan.pooling), _OUTPUT_TYPES.index(dtype)],
    )
    state = {
        name: torch.tensor(values, device="cpu")
        for name, values in zip(_DESCRIPTION, description, strict=True)
    }
    checksums = [_checksum(state.values()), _checksum([remapping, weights])]
    state["checksums"] = torch.tensor(checksums, device="cpu")
    return {**state, "remapping": remapping, "weights": weights}


def adding_to_checksum(state: Mapping[str, Tensor], weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields the pieces of `weights`, and adds each to the checksum of a state packed on meta."""
    for piece in weights:
        state["checksums"][1] = _checksum([piece], int(state["checksums"][1]))
        yield piece


def unpack(state: Mapping[str, Tensor], verify: bool = True) -> tuple[Plan, torch.dtype]:
    """Raises ValueError for a damaged state. Without `verify`, the contents are not read."""
    if (version := int(_entry(state, "version"))) != VERSION:
        raise ValueError(f"it has format version {version}, and this opdeck reads only {VERSION}")
    for name in ENTRIES:
        _entry(state, name)
    if unknown := sorted(set(state) - set(ENTRIES)):
        raise ValueError(f"it has unknown entries: {unknown}")
    of_description, of_contents = state["checksums"].tolist()
    if _checksum(state[name] for name in _DESCRIPTION) != of_description:
        raise ValueError("it is damaged: the tables' description does not match its checksum")
    tables = state["tables"].tolist()
    pooling, dtype = state["settings"].tolist()
    if not (0 <= pooling < len(POOLINGS) and 0 <= dtype < len(_OUTPUT_TYPES)):
        raise ValueError(f"it has unknown settings {[pooling, dtype]}")
    plan = Plan(
        tuple(EmbeddingTable(*table[:3]) for table in tables),
        tuple(table[3] for table in tables),
        tuple(state["feature_table_map"].tolist()),
        POOLINGS[pooling],
    )
    for name, size in zip(_CONTENTS, (sum(plan.remap_lengths), plan.weight_bytes), strict=True):
        if len(state[name]) != size:
            raise ValueError(f"it is damaged: {name!r} has {len(state[name])} values, not {size}")
    if verify and _checksum(state[name] for name in _CONTENTS) != of_contents:
        raise ValueError("it is damaged: the tables' contents do not match their checksum")
    return plan, _OUTPUT_TYPES[dtype]


def require_same(stored: Plan, own: Plan) -> None:
    pairs: list[tuple[str, object, object]] = [("tables", len(stored.tables), len(own.tables))]
    for t in range(min(len(stored.tables), len(own.tables))):
        pairs.append((f"table {t}", stored.tables[t], own.tables[t]))
        pairs.append((f"table {t}'s remapping length", stored.remap_sizes[t], own.remap_sizes[t]))
    pairs.append(("feature_table_map", stored.feature_table_map, own.feature_table_map))
    pairs.append(("pooling", stored.pooling, own.pooling))
    for name, theirs, ours in pairs:
        if theirs != ours:
            raise ValueError(f"mismatch in {name}: it has {theirs}, and the module has {ours}")


def _entry(state: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in state:
        raise ValueError(f"it has no {name!r}")
    tensor, (dtype, shape) = state[name], ENTRIES[name]
    if not isinstance(tensor, Tensor) or not has_values(tensor):
        raise ValueError(f"{name!r} is not a tensor with values")
    sizes_fit = all(want in (None, size) for want, size in zip(shape, tensor.shape, strict=False))
    if tensor.dtype != dtype or tensor.dim() != len(shape) or not sizes_fit:
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name!r} must be {dtype} of shape [{wanted}], "
            f"not {tensor.dtype} of shape {list(tensor.shape)}"
        )
    return tensor


def _checksum(tensors: Iterable[Tensor], checksum: int = 0) -> int:
    for tensor in filter(has_values, tensors):
        for piece in byte_pieces(tensor):
            checksum = zlib.crc32(piece, checksum)
    return checksum
