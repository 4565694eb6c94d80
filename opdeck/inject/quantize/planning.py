"""Chooses which of a model's modules are quantized, and how."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from opdeck.inject.rollback import is_unpatched
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.nn.experts import QuantizedExperts
from opdeck.ops.linear.layout import BLOCK
from opdeck.quantization.algorithms.fitting import choose_layout

from .importance import feed_forward_blocks
from .layers import is_transposed, matrices, matrix_names, quantized_class, unwrapped

MODES = {"int8": 8, "int4": 4}
_GROUP_SIZES = {8: 64, 4: 32}
# In these, as in the output head, int4 costs far more in perplexity than it saves in bytes.
_SENSITIVE = ("q_proj", "k_proj", "v_proj")

# By module name: bits and group size.
Plan = Mapping[str, tuple[int, int | None]]


def check_mode(quantize: object) -> None:
    if quantize not in (None, *MODES):
        raise ValueError(f"quantize must be None, 'int8' or 'int4', not {quantize!r}")


def left_out(model: nn.Module, exclude: str | Iterable[str]) -> set[nn.Module]:
    """The modules that stay in float by choice: those that are named, and peft's trained ones."""
    chosen = _matching(model, [exclude] if isinstance(exclude, str) else list(exclude))
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := module._modules.get(name), nn.Module):
                chosen.update(adapters.modules())
    return chosen


def plan_quantization(model: nn.Module, quantize: str, excluded: set[nn.Module]) -> Plan:
    """Names one module for each weight that can be quantized."""
    head, tokens = output_head(model), _token_embeddings(model)
    names = {module: name for name, module in model.named_modules()}
    linears, others = {}, {}
    for holders in holders_of_weights(model).values():
        first = min(holders, key=lambda module: isinstance(module, nn.Embedding))
        # A tied weight is quantized for all who hold it, or for none.
        if not all(_can_share(module, first) and module not in excluded for module in holders):
            continue
        name, bits = names[first], MODES[quantize]
        if quantized_class(first) is QuantizedLinear:
            own_name = name.replace(".base_layer", "").rpartition(".")[2]
            bits = 8 if head in holders or own_name in _SENSITIVE else bits
            linears[name] = (bits, _GROUP_SIZES[bits])
        elif quantized_class(first) is QuantizedExperts:
            others[name] = (bits, _dividing_group(first, bits))
        elif tokens.intersection(holders):
            others[name] = (8, _dividing_group(first, 8))
    return {
        **(_with_bytes_moved(model, linears, names) if quantize == "int4" else linears),
        **others,
    }


def output_head(model: nn.Module) -> Any:
    head = unwrapped(getattr(model, "get_output_embeddings", lambda: None)())
    return getattr(head, "original_module", head)


def _token_embeddings(model: nn.Module) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in model.modules():
        if getter := getattr(module, "get_input_embeddings", None):
            with contextlib.suppress(AttributeError, NotImplementedError):
                found.update(getter().modules())
    return found


def _dividing_group(module: nn.Module, bits: int) -> int:
    """A last group that is partly empty takes the bytes of a full one."""
    widths, usual = [matrix.shape[-1] for matrix in matrices(module).values()], _GROUP_SIZES[bits]
    return BLOCK if math.gcd(usual, *widths) == BLOCK else usual


def _with_bytes_moved(model: nn.Module, plan: Plan, names: dict[nn.Module, str]) -> Plan:
    """Trades int8's groups for int8 in the last feed-forward blocks, whose errors reach the logits.

    Only in Llama-style models: GPT-2's head, for one, needs its groups.
    """
    modules = {name: module for module, name in names.items()}

    def size(schemes: Plan) -> int:
        layouts = (choose_layout(*_shape(modules[n]), *s) for n, s in schemes.items())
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


def _shape(layer: nn.Module) -> tuple[int, int]:
    rows, columns = matrices(layer)["weight"].shape
    return rows, columns


def holders_of_weights(model: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that hold each matrix, by its id, so that no float weight is kept alive."""
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() > 1 and parameter.numel():
                holders.setdefault(id(parameter), []).append(module)
    return holders


def _can_share(module: Any, first: nn.Module) -> bool:
    if not (is_unpatched(module) and quantized_class(module)):
        return False
    weights = [module._parameters.get(name) for name in matrix_names(module)]
    is_plain = all(type(weight) is nn.Parameter for weight in weights)
    return is_plain and is_transposed(module) == is_transposed(first)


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


def warn_of_floats(model: nn.Module, excluded: set[nn.Module]) -> None:
    """If over a tenth of the weights stayed in float, and not by choice."""
    chosen = {id(parameter) for module in excluded for parameter in module.parameters(False)}
    left: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        is_float = not isinstance(parameter, QuantizedWeight) and id(parameter) not in chosen
        if is_float and parameter.dim() > 1:
            kind = type(model.get_submodule(name.rpartition(".")[0])).__name__
            left[kind] += parameter.numel()
    total = sum(parameter.numel() for parameter in model.parameters())
    if left.total() > total / 10:
        kinds = ", ".join(f"{n / total:.0%} in {kind}" for kind, n in left.most_common(3))
        warnings.warn(
            f"{left.total() / total:.0%} of the weights stay in float ({kinds}). opdeck quantizes "
            "linear layers, experts and token embeddings, unless they are subclassed, patched or "
            "offloaded. Name the others in exclude to accept this.",
            stacklevel=3,
        )
