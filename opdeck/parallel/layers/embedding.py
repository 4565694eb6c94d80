"""The vocabulary-parallel embedding."""

from torch import Tensor, nn

from opdeck.parallel.collectives.mappings import reduce_from_tensor_parallel_region
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.spec import Range, ShardSpec

from .base import StandaloneLayer


class VocabParallelEmbedding(StandaloneLayer, kind="embedding"):
    """A rank looks up the tokens that it holds, and gives zeros for the rest."""

    def __init__(
        self, group: TensorParallelGroup, ranges: list[Range], padding: int | None = None
    ) -> None:
        super().__init__(group, ranges)
        self.padding = padding  # in the whole vocabulary

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.ranges, self.padding

    def before(self, module: nn.Module, ids: Tensor) -> Tensor:
        self.group.current.is_in_layer = True
        nearest = ids.clamp(self.start, self.stop - 1)
        self._is_foreign = nearest != ids
        # An id beyond the vocabulary stays beyond every shard, so that all ranks refuse it.
        beyond = ids - ids.clamp(0, self.size - 1)
        return nearest - self.start + beyond

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        self.group.current.is_in_layer = False
        y = y.masked_fill(self._is_foreign.unsqueeze(-1), 0)
        return reduce_from_tensor_parallel_region(y, self.group)

    def follow(self, module: nn.Module, spec: ShardSpec) -> None:
        super().follow(module, spec)
        padding_idx = None
        if self.padding is not None and self.start <= self.padding < self.stop:
            padding_idx = self.padding - self.start
        module.padding_idx = padding_idx  # type: ignore[assignment]
