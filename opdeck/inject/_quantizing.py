"""Turns a model's linear layers into quantized ones."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from opdeck._tensors import is_conv1d
from opdeck.nn import QuantizedEmbedding, QuantizedLinear
from opdeck.parallel import OneDnnLinear

from ._surgery import become, is_unpatched

MODES = {"int8": 8, "int4": 4}
_LINEARS = (nn.Linear, OneDnnLinear)
_GROUP_SIZES = {8: 64, 4: 32}
# In these, as in the output head, int4 costs far more in perplexity than it saves in bytes.
_SENSITIVE = ("q_proj", "k_proj", "v_proj")

# By layer name: bits and group size.
Plan = Mapping[str, tuple[int, int | None]]


def check_mode(quantize: object) -> None:
    if quantize not in (None, *MODES):
        raise ValueError(f"quantize must be None, 'int8' or 'int4', not {quantize!r}")


def plan_quantization(model: nn.Module, quantize: str, exclude: str | Iterable[str]) -> Plan:
    """Names one linear layer for each weight that can be quantized."""
    if any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise ValueError("this model is already quantized")
    excluded = _matching(model, [exclude] if isinstance(exclude, str) else list(exclude))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    names = {module: name for name, module in model.named_modules()}
    plan = {}
    for holders in _holders(model).values():
        linears = [module for module in holders if not isinstance(module, nn.Embedding)]
        # A tied weight is quantized for all who hold it, or for none.
        if linears and all(_is_known(m, linears[0]) and m not in excluded for m in holders):
            name = names[linears[0]]
            sensitive = head in holders or name.rpartition(".")[2] in _SENSITIVE
            bits = 8 if sensitive else MODES[quantize]
            plan[name] = (bits, _GROUP_SIZES[bits])
    if not plan:
        raise ValueError("the model has no linear layer left to quantize")
    return plan


def quantize_layers(
    model: nn.Module, plan: Plan, prepare: Callable[[nn.Module], None] | None = None
) -> None:
    """`prepare` is given each layer just before its weight is read."""
    holders = _holders(model)
    for name, (bits, group_size) in plan.items():
        layer = model.get_submodule(name)
        sharing = holders.pop(id(layer.weight))
        if prepare:
            prepare(layer)
        try:
            quantized = QuantizedLinear.from_float(layer, bits, group_size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {name or 'the layer'}: {error}") from None
        for module in sharing:
            if isinstance(module, nn.Embedding):
                become(module, QuantizedEmbedding(quantized))
            else:
                quantized.bias = module._parameters.get("bias")  # it may be tied too
                become(module, quantized)


def _holders(model: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that hold each matrix, by its id, so that no float weight is kept alive."""
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() == 2 and parameter.numel():
                holders.setdefault(id(parameter), []).append(module)
    return holders


def _is_known(module: Any, linear: nn.Module) -> bool:
    """Subclasses are left alone: they may compute something else."""
    if not is_unpatched(module) or type(module._parameters.get("weight")) is not nn.Parameter:
        return False
    if type(module) is nn.Embedding:
        return module.max_norm is None and type(linear) in _LINEARS
    return type(module) is type(linear) and (type(module) in _LINEARS or is_conv1d(module))


def _matching(model: nn.Module, patterns: list[str]) -> set[nn.Module]:
    """A pattern matches any run of whole parts of a dotted name, and may hold wildcards."""
    found = set()
    for pattern in patterns:
        matches = {
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        }
        if not matches:
            raise ValueError(f"exclude: no module's name matches {pattern!r}")
        found |= matches
    return found
