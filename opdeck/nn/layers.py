"""Queries about any module's matrices, and `adopt`, which installs quantized ones."""

from collections.abc import Mapping

from torch import Tensor, nn

from opdeck.quantization.weight import QuantizedWeight

from .layer_state import STATE, QuantizedLayerState, attach_state
from .libraries import LIBRARIES, foreign_layer, set_class
from .linear import QuantizedLinear


def base_layer(module: nn.Module) -> nn.Module:
    """The layer inside an adapter, or the module itself."""
    for library in LIBRARIES:
        if (layer := library.base_layer(module)) is not None:
            return layer
    return module


def quantized_weights(module: nn.Module) -> dict[str, QuantizedWeight]:
    """The module's own quantized parameters, without its children's."""
    own: Mapping[str, Tensor | None] = module._parameters
    return {n: w for n, w in own.items() if isinstance(w, QuantizedWeight)}


def is_quantized(module: nn.Module) -> bool:
    """Whether one of its own parameters is quantized."""
    return bool(quantized_weights(module))


def is_adopted(module: nn.Module) -> bool:
    """Whether opdeck quantized it. A user may also put a quantized weight into any module."""
    return STATE.get(module) is not None


def is_bare_product(module: nn.Module) -> bool:
    """Whether its class computes just `x @ weight.T + bias`, and it is no output head."""
    return type(module) is QuantizedLinear and not module.keeps_input_precision


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether it is a float linear layer whose weight has a row for each input, as GPT-2's."""
    layer = foreign_layer(module)
    return layer is not None and layer.is_transposed and not layer.is_experts


def is_transposed(module: nn.Module) -> bool:
    """Whether its matrices are `[in_features, out_features]`. Quantized ones never are."""
    return (layer := foreign_layer(module)) is not None and layer.is_transposed


def was_transposed(module: nn.Module) -> bool:
    """Whether it is adopted, and its matrices are the transposes of the float ones."""
    return (state := STATE.get(module)) is not None and state.was_transposed


def takes_floats(module: nn.Module) -> bool:
    """Whether it is adopted, and becomes float again if a state dict has it in float."""
    return (state := STATE.get(module)) is not None and state.takes_floats


def float_class(module: nn.Module) -> type[nn.Module]:
    """The class that it has in float."""
    state = STATE.get(module)
    return state.float_class if state and state.float_class else type(module)


def matrix_names(module: nn.Module) -> tuple[str, ...]:
    """The parameters that are quantized with it: its `weight`, or else all its matrices."""
    if (known := STATE.get(module) or foreign_layer(module)) is not None:
        return known.matrices
    names = tuple(n for n, p in module._parameters.items() if p is not None and p.dim() == 2)
    is_layer = isinstance(module, (nn.Linear, nn.Embedding))
    return ("weight",) if is_layer or "weight" in names else names


def matrices(module: nn.Module) -> dict[str, Tensor]:
    """The module's matrices by name, each as `[out_features, in_features]`."""
    found = {name: getattr(module, name).detach() for name in matrix_names(module)}
    return {name: m.mT for name, m in found.items()} if is_transposed(module) else found


def adopt(
    module: nn.Module,
    weights: Mapping[str, nn.Parameter],
    *,
    takes_floats: bool = False,
    takes_other_scheme: bool = False,
) -> None:
    """Replace a float module's weights with quantized ones, each `[out_features, in_features]`.

    The module changes in place, so hooks and references to it stay valid. Most modules keep their
    class, since the weights carry their kernel. These do not:

    - `nn.Linear` itself becomes a `QuantizedLinear`, which calls the kernel directly.
    - transformers' `Conv1D` does too, since its weight is transposed and goes through `addmm`.
    - Experts become their integration's class, which makes one grouped call for each stack.
    """
    kind, foreign = type(module), foreign_layer(module)
    experts_class = foreign.experts_class if foreign else None
    if experts_class is not None:
        set_class(module, experts_class)
    elif kind is nn.Linear or foreign is not None:
        set_class(module, QuantizedLinear)
        module.out_features, module.in_features = weights["weight"].shape  # type: ignore[assignment]
    module._parameters.update(weights)
    state = QuantizedLayerState(
        matrices=tuple(weights),
        float_class=None if type(module) is kind else kind,
        was_transposed=foreign is not None and foreign.is_transposed,
        takes_floats=takes_floats or experts_class is not None,
        takes_other_scheme=takes_other_scheme,
    )
    attach_state(module, state)
