"""Chooses which of a model's modules are quantized, and how."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn

from opdeck.inject.families.registry import SENSITIVE_LAYERS
from opdeck.inject.libraries import LIBRARIES
from opdeck.nn import QuantizedWeight, libraries
from opdeck.nn.layers import base_layer, is_transposed, is_transposed_linear, matrices, matrix_names
from opdeck.nn.libraries import foreign_layer
from opdeck.ops.linear.layout import BLOCK
from opdeck.quantization.algorithms.fitting import choose_layout

from .importance import feed_forward_blocks
from .probing import Prober, Use

MODES = {"int8": 8, "int4": 4}
_GROUP_SIZES = {8: 64, 4: 32}


class Scheme(NamedTuple):
    bits: int
    group_size: int | None  # None gives each row one scale


Plan = Mapping[str, Scheme]  # by module name


def check_mode(quantize: object) -> None:
    if quantize not in (None, *MODES):
        raise ValueError(f"quantize must be None, 'int8' or 'int4', not {quantize!r}")


def left_out(model: nn.Module, exclude: str | Iterable[str]) -> set[nn.Module]:
    """The modules that stay in float by choice: those that are named, and adapters."""
    chosen = _matching(model, [exclude] if isinstance(exclude, str) else list(exclude))
    for library in LIBRARIES:
        chosen.update(library.trained_modules(model))
    return chosen


def plan_quantization(model: nn.Module, quantize: str, excluded: set[nn.Module]) -> Plan:
    """Names one module for each weight that can be quantized."""
    head, tokens, prober = output_head(model), token_embeddings(model), Prober()
    names = {module: name for name, module in model.named_modules()}
    sensitive = {
        base_layer(module)
        for module, name in names.items()
        if name.rpartition(".")[2] in SENSITIVE_LAYERS
    }
    sensitive |= _linear_routers(model)
    tables = tokens | _token_tables(model)
    unwanted = excluded | _routers(model) | _adapters(model)
    linears, others = {}, {}
    for holders in _tied_modules(model):
        # A tied weight is quantized for all who hold it, or for none.
        if unwanted.intersection(holders):
            continue
        uses = {module: prober.use_of(module) for module in holders}
        if None in uses.values() or len(set(map(is_transposed, holders))) > 1:
            continue
        first, bits = min(holders, key=lambda m: uses[m] is Use.EMBEDDING), MODES[quantize]
        if uses[first] is Use.EXPERTS:
            others[names[first]] = Scheme(bits, _dividing_group(first, bits))
        elif uses[first] is not Use.EMBEDDING:
            if head in holders or first in sensitive or tokens.intersection(holders):
                bits = 8
            linears[names[first]] = Scheme(bits, _GROUP_SIZES[bits])
        elif tables.intersection(holders):
            others[names[first]] = Scheme(8, _dividing_group(first, 8))
    if quantize == "int4":
        return {**_with_bytes_moved(model, linears, names), **others}
    return linears | others


# A model of any library may have these methods, which are transformers' convention.


def output_head(model: nn.Module) -> nn.Module | None:
    if (head := getattr(model, "get_output_embeddings", lambda: None)()) is None:
        return None
    head = base_layer(head)
    for library in LIBRARIES:
        if (original := library.frozen_original(head)) is not None:
            return original
    return head


def token_embeddings(model: nn.Module) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in model.modules():
        if getter := getattr(module, "get_input_embeddings", None):
            with contextlib.suppress(AttributeError, NotImplementedError):
                found.update(getter().modules())
    return found


def _token_tables(model: nn.Module) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for library in libraries.LIBRARIES:
        for module in model.modules():
            for table in library.token_tables(module):
                found.update(table.modules())  # it may be an adapter around the table
    return found


def saves_itself(model: nn.Module) -> bool:
    """Whether some of it is saved in a checkpoint that other programs open too."""
    return any(hasattr(module, "save_pretrained") for module in model.modules())


def holders_of_weights(model: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that hold each matrix, by its id, so that no float weight is kept alive."""
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() > 1 and parameter.numel():
                holders.setdefault(id(parameter), []).append(module)
    return holders


def matrix_ids(module: nn.Module) -> list[int]:
    return [id(module._parameters.get(name)) for name in matrix_names(module)]


def _tied_modules(model: nn.Module) -> Iterable[list[nn.Module]]:
    """The groups of modules that have the same matrices, which no other module holds."""
    holders_by_id = holders_of_weights(model)
    for key, holders in holders_by_id.items():
        if any(isinstance(module, torch.jit.ScriptModule) for module in holders):
            continue
        ids = matrix_ids(holders[0])
        is_whole = all(holders_by_id.get(each) == holders for each in ids)
        if ids[:1] == [key] and is_whole and all(matrix_ids(m) == ids for m in holders):
            yield holders


def _beside_experts(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """Each sibling of experts that is no foreign layer itself, with the number of those experts."""
    for parent in model.modules():
        layers = {child: foreign_layer(base_layer(child)) for child in parent.children()}
        for child, layer in layers.items():
            if layer is not None and layer.is_experts:
                count = len(getattr(base_layer(child), layer.matrices[0]))
                yield from ((other, count) for other in layers if layers[other] is None)


def _routers(model: nn.Module) -> set[nn.Module]:
    """Beside experts, whatever is not a plain linear layer."""
    return {module for module, _ in _beside_experts(model) if type(module) is not nn.Linear}


def _linear_routers(model: nn.Module) -> set[nn.Module]:
    """The linear layers that score experts, whose picks int4's errors would change."""
    routers: set[nn.Module] = set()
    for module, count in _beside_experts(model):
        linears = [part for part in module.modules() if isinstance(part, nn.Linear)]
        # LongCat's router also scores experts that have no weights, at most as many again.
        if linears and count <= linears[-1].out_features <= 2 * count:
            routers.update(linears)
    return routers


def _adapters(model: nn.Module) -> set[nn.Module]:
    """If a linear layer is frozen, the modules with trainable bare matrices: a home-made LoRA's."""
    layers = {m for m in model.modules() if isinstance(m, nn.Linear) or is_transposed_linear(m)}
    if all(p.requires_grad for m in layers for p in m.parameters(recurse=False)):
        return set()
    return {
        module
        for module in set(model.modules()) - layers
        if not isinstance(module, nn.Embedding)
        and any(p.requires_grad and p.dim() == 2 for p in module.parameters(recurse=False))
        and foreign_layer(module) is None
    }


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
        return sum(
            math.prod(choose_layout(matrix.shape[0], matrix.shape[1], *scheme).shape)
            for name, scheme in schemes.items()
            for matrix in matrices(modules[name]).values()
        )

    by_rows = {name: Scheme(8, None) for name, scheme in plan.items() if scheme.bits == 8}
    spare = size({name: plan[name] for name in by_rows}) - size(by_rows)
    moved: dict[str, Scheme] = {}
    for block in reversed(feed_forward_blocks(model)):
        now = {names[m]: plan[names[m]] for m in (*block.feeders, block.last) if names[m] in plan}
        # The last layer keeps its groups, so that sharding along its input changes no code.
        wider = {name: Scheme(8, 64 if name == names[block.last] else None) for name in now}
        if block.norm is None or (spare := spare + size(now) - size(wider)) < 0:
            break
        moved |= wider
    return {**plan, **by_rows, **moved} if moved else plan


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
            "experts, token embeddings and matrices that only go through F.linear, unless their "
            "module is patched or offloaded. Name the others in exclude to accept this.",
            stacklevel=3,
        )
