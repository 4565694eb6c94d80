"""Quantizes a model according to a plan, one module at a time."""

from torch import Tensor, nn

from opdeck.nn.layers import (
    adopt,
    is_adopted,
    is_transposed_linear,
    matrices,
    matrix_names,
    quantized_weights,
)
from opdeck.quantization.weight import fit, require_kernel_dtype

from .importance import Importance
from .planning import Plan
from .structure import holders_of_weights, matrix_ids


class Quantizer:
    """Quantizes modules one by one, so that each can be quantized as soon as it is loaded."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._is_mixed = any(each.bits < 8 for layer in plan.values() for each in layer)
        self._importance = Importance(model) if self._is_mixed else None
        self._names: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._names.setdefault(module, []).append(name)
        self.replan(plan)

    def replan(self, plan: Plan) -> None:
        """Switch to another plan, and find the tied weights again."""
        self._plan, self._planned = plan, set(map(self._model.get_submodule, plan))
        holders = holders_of_weights(self._model)
        self._holders = {m: holders.get(matrix_ids(m)[0], [m]) for m in self._planned}

    def holders(self, name: str) -> list[str]:
        """The names of all modules that share that planned one's weights."""
        tied = self._holders[self._model.get_submodule(name)]
        return [name for module in tied for name in self._names[module]]

    def is_ready(self, name: str) -> bool:
        """Whether the module is loaded, with all that its importance is estimated from."""
        layer = self._model.get_submodule(name)
        has_values = not any(matrix.is_meta for matrix in matrices(layer).values())
        return has_values and (
            self._importance is None or self._importance.can_estimate(layer, self._planned)
        )

    def quantize(self, name: str, moments: Tensor | None = None) -> None:
        """Quantize one module. `moments` is its `x.T @ x`; without it, the inputs are estimated."""
        layer, precisions = self._model.get_submodule(name), self._plan[name]
        estimated = None if self._importance is None else self._importance.estimate(layer)
        moments = estimated if moments is None else moments
        weights = []
        try:
            for values, precision in zip(matrices(layer).values(), precisions, strict=True):
                require_kernel_dtype(values)
                bits, group_size, scheme, multiples = precision
                weight = fit(values, bits, group_size, moments, scheme, multiples)
                weights.append(nn.Parameter(weight))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {name or 'the layer'}: {error}") from None
        holders = self._holders[layer]
        takes_floats = not _was_always_quantized(holders)
        for module in holders:
            adopt(
                module,
                dict(zip(matrix_names(module), weights, strict=True)),
                takes_floats=takes_floats,
                takes_other_scheme=self._is_mixed and precisions[0].bits == 8,
            )


def _was_always_quantized(holders: list[nn.Module]) -> bool:
    """Whether every release quantized these modules, so that no state dict has them in float."""
    others = [m for m in holders if type(m) is not nn.Linear and not is_transposed_linear(m)]
    return len(others) < len(holders) and all(type(module) is nn.Embedding for module in others)


def adopt_weights(model: nn.Module, unchanged: set[nn.Module]) -> None:
    """Adopts each module that was loaded with quantized weights."""
    for module in model.modules():
        names = matrix_names(module)
        is_loaded = bool(names) and set(names) <= quantized_weights(module).keys()
        if is_loaded and module not in unchanged and not is_adopted(module):
            adopt(module, {name: module.get_parameter(name) for name in names})
