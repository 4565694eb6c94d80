"""Carries a plan out, one module at a time."""

from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES, is_conv1d
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.nn.linear import QuantizedScaledEmbedding

from .importance import Importance
from .layers import matrices, matrix_names, quantized_class, to_quantized
from .planning import Plan, holders_of_weights


class Quantizer:
    """The weights need their values only when their turn comes."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._is_mixed = any(bits == 4 for bits, _ in plan.values())
        self._importance = Importance(model) if self._is_mixed else None
        self._can_be_saved = any(hasattr(module, "save_pretrained") for module in model.modules())
        self._names: dict[nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._names.setdefault(module, []).append(name)
        self.replan(plan)

    def replan(self, plan: Plan) -> None:
        """Also looks at the ties anew."""
        self._planned = set(map(self._model.get_submodule, plan))
        ties = holders_of_weights(self._model).values()
        self._plan, self._holders = plan, {module: tied for tied in ties for module in tied}

    def holders(self, name: str) -> list[str]:
        tied = self._holders[self._model.get_submodule(name)]
        return [name for module in tied for name in self._names[module]]

    def is_ready(self, name: str) -> bool:
        """Whether what it is rounded by has values, and is quantized if it must come first."""
        layer = self._model.get_submodule(name)
        has_values = not any(matrix.is_meta for matrix in matrices(layer).values())
        return has_values and (
            self._importance is None or self._importance.can_estimate(layer, self._planned)
        )

    def quantize(self, name: str, moments: Tensor | None = None) -> None:
        """`moments` is the layer's `x.T @ x`. Without it, the inputs are estimated."""
        layer, (bits, group_size) = self._model.get_submodule(name), self._plan[name]
        estimated = self._importance and self._importance(layer)
        # Free offsets are a little better, but only zero points open without opdeck.
        zero_points = self._can_be_saved and not is_conv1d(layer)
        options = (bits, group_size, estimated if moments is None else moments, zero_points)
        weights = {}
        try:
            for key, values in matrices(layer).items():
                if values.dtype not in FLOAT_TYPES:
                    raise TypeError(
                        f"the weight must be float32, bfloat16 or float16, not {values.dtype}"
                    )
                weights[key] = nn.Parameter(QuantizedWeight._fitted(values, *options))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {name or 'the layer'}: {error}") from None
        holders = self._holders[layer]
        kinds = set(map(quantized_class, holders))
        for module in holders:
            to_quantized(module, weights)
            if self._is_mixed and bits == 8:
                vars(module)["_takes_stored_scheme"] = True
            if QuantizedLinear not in kinds or QuantizedScaledEmbedding in kinds:
                vars(module)["_takes_floats"] = True


def adopt_weights(model: nn.Module, unchanged: set[nn.Module]) -> None:
    """Gives each module that was loaded with quantized weights the class that computes on them."""
    for module in model.modules():
        if module not in unchanged and quantized_class(module):
            weights = {name: module._parameters.get(name) for name in matrix_names(module)}
            if all(isinstance(weight, QuantizedWeight) for weight in weights.values()):
                to_quantized(module, weights)
