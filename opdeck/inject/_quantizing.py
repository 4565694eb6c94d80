"""Turns a model's linear layers into quantized ones."""

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from torch import Tensor, nn

from opdeck._tensors import is_conv1d
from opdeck.nn import QuantizedEmbedding, QuantizedLinear
from opdeck.ops.linear import choose_layout
from opdeck.parallel import OneDnnLinear

from ._importance import Importance, feed_forward_blocks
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
    return _with_bytes_moved(model, plan, names) if quantize == "int4" else plan


def _with_bytes_moved(model: nn.Module, plan: Plan, names: dict[nn.Module, str]) -> Plan:
    """Trades int8's groups for int8 in the last feed-forward blocks, whose errors reach the logits.

    Only in Llama-style models: GPT-2's head, for one, needs its groups.
    """

    def size(schemes: Plan) -> int:
        layouts = (choose_layout(*_shape(model.get_submodule(n)), *s) for n, s in schemes.items())
        return sum(math.prod(layout.shape) for layout in layouts)

    by_rows: Plan = {name: (8, None) for name, (bits, _) in plan.items() if bits == 8}
    spare = size({name: plan[name] for name in by_rows}) - size(by_rows)
    moved: dict[str, tuple[int, int | None]] = {}
    for block in reversed(feed_forward_blocks(model)):
        now = {names[m]: plan[names[m]] for m in (*block.feeders, block.last) if names[m] in plan}
        # The last layer keeps its groups, so that a split along its input changes no code.
        wider = {name: (8, None) if name != names[block.last] else (8, 64) for name in now}
        if block.norm is None or (spare := spare + size(now) - size(wider)) < 0:
            break
        moved |= wider
    return {**plan, **by_rows, **moved} if moved else plan


def _shape(layer: Any) -> tuple[int, int]:
    rows, columns = layer.weight.shape
    return (columns, rows) if is_conv1d(layer) else (rows, columns)


def quantize_layers(
    model: nn.Module,
    plan: Plan,
    prepare: Callable[[nn.Module], object] = id,
    measured: Iterable[tuple[str, Tensor | None]] = (),
) -> None:
    """`prepare` is given each layer just before its weight is read.

    `measured` has some layers' `x.T @ x`. The others' inputs are estimated.
    """
    holders, is_mixed = _holders(model), any(bits == 4 for bits, _ in plan.values())
    estimate = Importance(model, prepare) if is_mixed else lambda _: None
    rest = dict(plan)
    for name, moments in chain(measured, ((name, None) for name in plan if name in rest)):
        layer, (bits, group_size) = model.get_submodule(name), rest.pop(name)
        sharing = holders.pop(id(layer.weight))
        prepare(layer)
        estimated = estimate(layer)
        try:
            inputs = estimated if moments is None else moments
            quantized = QuantizedLinear._fitted(layer, bits, group_size, inputs)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {name or 'the layer'}: {error}") from None
        for module in sharing:
            if isinstance(module, nn.Embedding):
                become(module, QuantizedEmbedding(quantized))
            else:
                quantized.bias = module._parameters.get("bias")  # it may be tied too
                become(module, quantized)
            if is_mixed and bits == 8:
                vars(module)["_takes_stored_scheme"] = True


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
