"""This rank's shards of a quantized checkpoint's tensors."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from opdeck.integrations.transformers.folders import checksums
from opdeck.nn import QuantizedWeight
from opdeck.nn.layers import is_transposed, matrix_names
from opdeck.parallel.parallelize import ParallelConfig, local_shard_ranges, shard_model
from opdeck.parallel.shards.spec import Range, take_shard
from opdeck.parallel.shards.state import group_of
from opdeck.quantization.formats import compressed_tensors
from opdeck.quantization.formats.format import Parts, Settings
from opdeck.quantization.weight import as_weight

from .expected import tie_early


class LocalShards:
    """Shards the empty model if it is to be tensor-parallel, and slices tensors to match."""

    def __init__(self, model: PreTrainedModel, parallel: ParallelConfig) -> None:
        self._model = model
        self._shapes = {n: p.shape for n, p in model.named_parameters(remove_duplicate=False)}
        if parallel.ranks > 1:
            tie_early(model)
            with torch.device("cpu"):
                shard_model(model, parallel, for_quantization=True)
        self._ranges = local_shard_ranges(model)
        self.parameter_names = sorted({name.rpartition(".")[2] for name in self._ranges})

    def __contains__(self, name: str) -> bool:
        return name in self._ranges

    def verify(self, files: list[str]) -> None:
        """Checks the checksums. The ranks divide the files, and all raise if one is damaged."""
        group, problem = group_of(self._model), None
        if group:
            files = files[group.rank :: group.size]
        try:
            for file in files:
                checksums.verify(file)
        except ValueError as error:
            problem = str(error)
        problems = group.exchange_objects(problem) if group else [problem]
        if message := next(filter(None, problems), None):
            raise ValueError(message)

    def own_experts(self, name: str, each: list[Parts]) -> list[Parts]:
        """This rank's experts, where the checkpoint has a separate matrix for each expert."""
        if name not in self or len(self._shapes[name]) != 3 or len(each) != self._shapes[name][0]:
            return each
        ((start, stop),) = self._ranges[name][1]
        return each[start:stop]

    def read(self, name: str, parts: Parts, settings: Settings) -> Tensor:
        """Reads only this rank's shard, or the whole weight if the shard would split a group."""
        dim, ranges = self._shard_of(name, is_quantized=True)
        own = [compressed_tensors.narrowed(parts, settings, dim, *each) for each in ranges]
        if None in own or compressed_tensors.shape_of(parts) != self._shape(name, True):
            return compressed_tensors.read(parts, settings)
        weights: list[Tensor] = [compressed_tensors.read(each, settings) for each in own if each]
        return weights[0] if len(weights) == 1 else self._as_stored(name, torch.cat(weights, dim))

    def shard(self, name: str, value: Tensor) -> Tensor:
        """This rank's shard.

        A value that is a shard already, or has a wrong shape, is unchanged.
        """
        is_quantized = isinstance(value, QuantizedWeight)
        if name not in self or value.shape != self._shape(name, is_quantized):
            return value
        own = take_shard(value, *self._shard_of(name, is_quantized=is_quantized))
        return self._as_stored(name, own) if is_quantized else own

    def _is_transposed(self, name: str) -> bool:
        path, _, key = name.rpartition(".")
        module = self._model.get_submodule(path)
        return is_transposed(module) and key in matrix_names(module)

    def _shape(self, name: str, is_quantized: bool) -> tuple[int, ...]:
        """Quantized weights have a row for each output."""
        shape = self._shapes[name]
        swaps = is_quantized and self._is_transposed(name)
        return (*shape[:-2], shape[-1], shape[-2]) if swaps else tuple(shape)

    def _shard_of(self, name: str, *, is_quantized: bool) -> tuple[int, tuple[Range, ...]]:
        dim, ranges = self._ranges[name]
        swaps = is_quantized and self._is_transposed(name) and len(self._shapes[name]) == 2
        return 1 - dim if swaps else dim, ranges

    def _as_stored(self, name: str, value: Tensor) -> Tensor:
        """A shard that splits a block of codes is float, and so needs the float layer's layout."""
        value = as_weight(value, value.dtype) if isinstance(value, QuantizedWeight) else value
        swaps = not isinstance(value, QuantizedWeight) and self._is_transposed(name)
        return value.mT.contiguous() if swaps else value
