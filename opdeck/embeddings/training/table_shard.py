"""A sharded table's entry in a state dict."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, make_wrapper

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem

aten = torch.ops.aten
_ON_LOCAL_ROWS = (aten.detach, aten.clone, aten._to_copy, aten.empty_like, aten.zeros_like)
WAYS_TO_SAVE = (
    "Save it from every rank with opdeck.parallel.save_checkpoint or torch.distributed.checkpoint, "
    "or call full_tensor() on the state dict's shards on every rank first"
)


class TableShard(Tensor):
    """A tensor with the whole table's shape that holds only the rows in `span`, possibly none.

    `torch.distributed.checkpoint` saves and loads it. `torch.save`, and any operator that would
    mistake the shard for the whole table, raises. A DTensor would not do: it cannot say that one
    rank has all the rows, and it lets a lone shard be pickled.
    """

    local: Tensor
    span: range
    _group: "weakref.ref[dist.ProcessGroup]"  # unlike a group, a reference to one can be copied

    def __new__(
        cls, local: Tensor, span: range, rows: int, group: "weakref.ref[dist.ProcessGroup]"
    ) -> "TableShard":
        self = make_wrapper(cls, (rows, *local.shape[1:]), dtype=local.dtype, device=local.device)
        self.local, self.span, self._group = local, span, group
        return self

    def full_tensor(self) -> Tensor:
        """The whole table. Every rank calls it."""
        if (group := self._group()) is None:
            raise RuntimeError("the process group of these sharded tables has been destroyed")
        whole = self.local.new_zeros(self.shape)
        whole[self.span.start : self.span.stop] = self.local
        dist.all_reduce(whole, group=group)
        return whole

    def rows_from(self, source: Tensor) -> Tensor:
        """This shard's rows of the whole table, or of a shard that has them."""
        if not isinstance(source, TableShard):
            return source[self.span.start : self.span.stop]
        if source.span != self.span:
            raise ValueError(
                f"a shard with the rows in {source.span} cannot fill one with those in "
                f"{self.span}: go through torch.distributed.checkpoint, or full_tensor()"
            )
        return source.local

    def _with(self, local: Tensor) -> "TableShard":
        return TableShard(local, self.span, len(self), self._group)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> "TableShard":
        shard, *rest = args
        if isinstance(shard, TableShard):
            kind, kwargs = func.overloadpacket, kwargs or {}
            if kind in _ON_LOCAL_ROWS:
                return shard._with(func(shard.local, *rest, **kwargs))
            if kind is aten.new_empty and tuple(rest[0]) == shard.shape:  # as `async_save` stages
                return shard._with(func(shard.local, shard.local.shape, **kwargs))
            if kind is aten.copy_:
                shard.local.copy_(shard.rows_from(rest[0]))
                return shard
        raise RuntimeError(f"{func} needs the whole of a sharded table. {WAYS_TO_SAVE}")

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise RuntimeError(f"this rank holds only a shard of the table. {WAYS_TO_SAVE}")

    def __deepcopy__(self, memo: dict[int, object]) -> "TableShard":
        return self._with(self.local.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableShard(shape={list(self.shape)}, rows={self.span}, dtype={self.dtype})"

    def __create_chunk_list__(self) -> "list[ChunkStorageMetadata]":
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        corner = torch.Size([self.span.start, *[0] * (self.dim() - 1)])
        return [ChunkStorageMetadata(corner, self.local.shape)] if self.span else []

    def __create_write_items__(self, key: str, value: Tensor) -> "list[WriteItem]":
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.local)
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: "MetadataIndex") -> Tensor:
        return self.local
