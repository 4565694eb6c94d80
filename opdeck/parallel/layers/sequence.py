"""Sequence parallelism: in training, each rank computes a block's norms for only some positions.

A block's attention and feed-forward modules gather the positions, and their rows reduce-scatter
them again. That moves as many bytes as an all-reduce, and divides the activations saved for
backward.
"""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tree_map_only
from opdeck.parallel.collectives.sequence import (
    gather_from_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
)
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.spec import divide

from .base import AroundForward

Output = TypeVar("Output")


class SequenceParallelBlock(AroundForward, kind="sequence-parallel block"):
    """The first block of the stack scatters the positions, and the last gathers them."""

    def __init__(self, group: TensorParallelGroup, is_first: bool, is_last: bool) -> None:
        self.group, self.is_first, self.is_last = group, is_first, is_last

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.is_first, self.is_last

    def before(self, block: nn.Module, x: Tensor) -> Tensor:
        group, current = self.group, self.group.current
        is_in_pass = not self.is_first and group.lock.method != ""
        if is_in_pass and block.training != (current.last_positions is not None):
            raise RuntimeError("sequence_parallel needs all the blocks in one mode, train or eval")
        if not block.training:
            current.positions = current.last_positions = None
            return x
        if not is_in_pass:  # it is the first, or activation checkpointing runs it again
            counts = [[x.shape[1]]] if self.is_first else group.exchange([x.shape[1]])
            ranges = divide(sum(count for (count,) in counts), group.size)
            current.last_positions = [stop - start for start, stop in ranges]
        current.positions, current.scatters = current.last_positions, False
        group.rng.use_local(x.device)
        return scatter_to_sequence_parallel_region(x, group) if self.is_first else x

    def after(self, block: nn.Module, y: Output) -> Output:
        group = self.group
        if block.training:
            group.rng.use_shared()
            if self.is_last:
                y = changed_output(y, lambda x: gather_from_sequence_parallel_region(x, group))
            group.current.positions = None
        return y


class NeedsAllPositions(AroundForward, kind="needs all positions"):
    """Gathers the positions before an attention or feed-forward module, and scatters them after it.

    If the module `ends_in_row`, that row's reduce-scatter does the scattering.
    """

    def __init__(self, group: TensorParallelGroup, ends_in_row: bool) -> None:
        self.group, self.ends_in_row = group, ends_in_row

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.ends_in_row

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        group = self.group
        if group.current.positions is None:
            return x
        group.rng.use_shared()
        group.current.scatters = self.ends_in_row
        return gather_from_sequence_parallel_region(x, group)

    def after(self, module: nn.Module, y: Output) -> Output:
        group = self.group
        if group.current.positions is None:
            return y
        group.rng.use_local(tensors_in(y)[0].device)
        group.current.scatters = False
        if self.ends_in_row:
            return y
        return changed_output(y, lambda x: scatter_to_sequence_parallel_region(x, group))


def changed_output(output: Output, change: Callable[[Tensor], Tensor]) -> Output:
    """The output, with `change` applied to its first tensor."""
    first = tensors_in(output)[0]
    return tree_map_only(Tensor, lambda x: change(x) if x is first else x, output)
