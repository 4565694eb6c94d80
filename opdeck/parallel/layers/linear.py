"""The column-parallel and row-parallel linear layers, called columns and rows in this package.

A column gives each rank some of its outputs, such as whole attention heads. The row that follows
takes those as its inputs, so the pair needs one all-reduce in forward and one in backward.
"""

import torch
from torch import Tensor, nn

from opdeck.parallel.collectives.mappings import (
    copy_to_tensor_parallel_region,
    gather_from_tensor_parallel_region,
    reduce_from_tensor_parallel_region,
)
from opdeck.parallel.collectives.sequence import reduce_scatter_to_sequence_parallel_region
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.local import as_dtensor, unwrap_dtensor
from opdeck.parallel.shards.spec import Range, ShardSpec

from .base import ParallelLayer, StandaloneLayer
from .resharding import ReshardInputs, ReshardOutputs


class ColumnParallelLinear(ParallelLayer, kind="column"):
    """Y_i = X A_i: every rank takes the whole input, and gives its own outputs."""

    backward_only = True

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        if module.training:
            self.group.rng.use_local(x.device)
        return copy_to_tensor_parallel_region(x, self.group, shared=True)

    def follow(self, module: nn.Module, spec: ShardSpec) -> None:
        if spec.held != spec.wanted:
            ReshardOutputs(self.group, spec.held, spec.wanted).attach(module)


class RowParallelLinear(ParallelLayer, kind="row"):
    """Y = sum of X_i A_i: every rank takes its own inputs, and gives the whole output."""

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        group = self.group
        # Every rank adds the bias, and so gets its full gradient, but the sum must hold it once.
        if group.rank and (bias := module._parameters["bias"]) is not None:
            y = y - unwrap_dtensor(bias).detach().to(y.dtype)
        if not torch.compiler.is_compiling():
            group.current.copied.clear()
        if group.current.scatters:
            group.rng.use_local(y.device)
            return reduce_scatter_to_sequence_parallel_region(y, group)
        group.rng.use_shared()
        return reduce_from_tensor_parallel_region(y, group)

    def follow(self, module: nn.Module, spec: ShardSpec) -> None:
        if spec.held != spec.wanted:
            ReshardInputs(self.group, spec.wanted, spec.held).attach(module)


class GatheredColumnParallelLinear(StandaloneLayer, kind="gathered column"):
    """A column that no row follows, such as the output head: Megatron-LM's `gather_output=True`.

    With `feeds_loss`, it returns a sharded DTensor in a pass that computes a vocabulary-parallel
    loss.
    """

    def __init__(
        self, group: TensorParallelGroup, ranges: list[Range], feeds_loss: bool = False
    ) -> None:
        super().__init__(group, ranges)
        self.feeds_loss = feeds_loss

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.ranges, self.feeds_loss

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        self.group.current.is_in_layer = True
        return copy_to_tensor_parallel_region(x, self.group, shared=True)

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        group = self.group
        group.current.is_in_layer = False
        if self.feeds_loss and group.current.keeps_logits_sharded:
            return as_dtensor(y, group.mesh, y.dim() - 1, self.size)
        widths = [stop - start for start, stop in self.ranges]
        return gather_from_tensor_parallel_region(y, group, widths)


class ScatteredRowParallelLinear(StandaloneLayer, RowParallelLinear, kind="scattered row"):
    """A row that no column leads up to: Megatron's `input_is_parallel=False`."""

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        self.group.current.is_in_layer = True
        x = copy_to_tensor_parallel_region(x, self.group)
        return x[..., self.start : self.stop].contiguous()

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        self.group.current.is_in_layer = False
        return super().after(module, y)
