"""This rank's slices of a quantized checkpoint's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdeck.inject.quantize.layers import is_transposed, matrix_names
from opdeck.nn import QuantizedWeight
from opdeck.parallel.parallelize import ParallelConfig, local_shard_ranges, shard_model
from opdeck.parallel.shards.placement import group_of
from opdeck.parallel.shards.spec import take_shard
from opdeck.quantization.formats import compressed_tensors
from opdeck.quantization.weight import as_weight

from .expected import tie_early


class Slices:
    """Splits the empty model, if it is to be split."""

    def __init__(self, model: Any, split: ParallelConfig) -> None:
        self._model = model
        self._shapes = {n: p.shape for n, p in model.named_parameters(remove_duplicate=False)}
        if split.ranks > 1:
            tie_early(model)
            with torch.device("cpu"):
                shard_model(model, split, for_codes=True)
        self._slices = local_shard_ranges(model)
        self.parameter_names = sorted({name.rpartition(".")[2] for name in self._slices})

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def on_one_rank(self, check: Callable[[str], None], files: list[str]) -> None:
        """A checksum is of a whole file, so the ranks share the files out."""
        team, problem = group_of(self._model), None
        try:
            for file in files[team.rank :: team.size] if team else files:
                check(file)
        except ValueError as error:
            problem = str(error)
        for message in filter(None, team.exchange_objects(problem) if team else [problem]):
            raise ValueError(message)

    def own_experts(self, name: str, each: list[Any]) -> list[Any]:
        """Of a stack that the checkpoint has as one matrix for each expert."""
        if name not in self or len(self._shapes[name]) != 3 or len(each) != self._shapes[name][0]:
            return each
        ((start, stop),) = self._slices[name][1]
        return each[start:stop]

    def read(self, name: str, parts: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
        """It reads all of a weight whose groups or words the cut would break."""
        dim, ranges = self._cut_of(name, is_quantized=True)
        own = [compressed_tensors.narrowed(parts, settings, dim, *each) for each in ranges]
        if None in own or compressed_tensors.shape_of(parts) != self._shape(name, True):
            return compressed_tensors.read(parts, settings)
        weights = [compressed_tensors.read(each, settings) for each in own]  # type: ignore[arg-type]
        return weights[0] if len(weights) == 1 else self._as_stored(name, torch.cat(weights, dim))  # type: ignore[arg-type]

    def cut(self, name: str, value: Tensor) -> Tensor:
        """One that is a slice already, or has a wrong shape, stays as it is."""
        is_quantized = isinstance(value, QuantizedWeight)
        if name not in self or value.shape != self._shape(name, is_quantized):
            return value
        own = take_shard(value, *self._cut_of(name, is_quantized=is_quantized))
        return self._as_stored(name, own) if is_quantized else own

    def _is_turned(self, name: str) -> bool:
        path, _, key = name.rpartition(".")
        module = self._model.get_submodule(path)
        return is_transposed(module) and key in matrix_names(module)

    def _shape(self, name: str, is_quantized: bool) -> tuple[int, ...]:
        """Quantized weights have a row for each output."""
        shape = self._shapes[name]
        is_turned = is_quantized and self._is_turned(name)
        return (*shape[:-2], shape[-1], shape[-2]) if is_turned else tuple(shape)

    def _cut_of(self, name: str, *, is_quantized: bool) -> tuple[int, Any]:
        dim, ranges = self._slices[name]
        is_turned = is_quantized and self._is_turned(name) and len(self._shapes[name]) == 2
        return 1 - dim if is_turned else dim, ranges

    def _as_stored(self, name: str, value: Tensor) -> Tensor:
        """A cut inside a block of codes leaves floats, which go as the float layer has them."""
        value = as_weight(value, value.dtype) if isinstance(value, QuantizedWeight) else value
        is_turned = not isinstance(value, QuantizedWeight) and self._is_turned(name)
        return value.mT.contiguous() if is_turned else value
