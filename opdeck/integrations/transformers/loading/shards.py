"""This rank's shards of a quantized checkpoint's tensors."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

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
    """It shards the empty model, if that is to be tensor-parallel."""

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

    def on_one_rank(self, check: Callable[[str], None], files: list[str]) -> None:
        """A checksum is of a whole file, so the ranks share the files out."""
        group, problem = group_of(self._model), None
        try:
            for file in files[group.rank :: group.size] if group else files:
                check(file)
        except ValueError as error:
            problem = str(error)
        problems = group.exchange_objects(problem) if group else [problem]
        if message := next(filter(None, problems), None):
            raise ValueError(message)

    def own_experts(self, name: str, each: list[Parts]) -> list[Parts]:
        """Of a stack that the checkpoint has as one matrix for each expert."""
        if name not in self or len(self._shapes[name]) != 3 or len(each) != self._shapes[name][0]:
            return each
        ((start, stop),) = self._ranges[name][1]
        return each[start:stop]

    def read(self, name: str, parts: Parts, settings: Settings) -> Tensor:
        """It reads all of a weight whose groups or words the shard's edge would break."""
        dim, ranges = self._shard_of(name, is_quantized=True)
        own = [compressed_tensors.narrowed(parts, settings, dim, *each) for each in ranges]
        if None in own or compressed_tensors.shape_of(parts) != self._shape(name, True):
            return compressed_tensors.read(parts, settings)
        weights: list[Tensor] = [compressed_tensors.read(each, settings) for each in own if each]
        return weights[0] if len(weights) == 1 else self._as_stored(name, torch.cat(weights, dim))

    def shard(self, name: str, value: Tensor) -> Tensor:
        """One that is a shard already, or has a wrong shape, stays as it is."""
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
        """An edge inside a block of codes leaves floats, which go as the float layer has them."""
        value = as_weight(value, value.dtype) if isinstance(value, QuantizedWeight) else value
        swaps = not isinstance(value, QuantizedWeight) and self._is_transposed(name)
        return value.mT.contiguous() if swaps else value
