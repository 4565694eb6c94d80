"""Chooses which of a model's modules are quantized, and with how many bits.

int8 is uniform, in groups of 64. So is int4 outside transformers, in groups of 32, with int8 for
the embeddings, the head, routers and the query, key and value projections.

In a transformers model, int4 is a mix of 4, 5, 6 and 8 bits that takes no more bytes than that
uniform plan. For a decoder whose head follows an RMS norm it also takes no more than llama.cpp's
Q4_K_M, and the head has 6 or 8 bits. Other models keep 8 bits for their head and embeddings, and
routers always do.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from opdeck.inject.families.registry import SENSITIVE_LAYERS
from opdeck.inject.libraries import LIBRARIES
from opdeck.nn import QuantizedWeight
from opdeck.nn.layers import base_layer, is_transposed, matrices, matrix_names
from opdeck.ops.linear.packings.layout import BLOCK
from opdeck.parallel.shards.state import shard_specs_of

from . import roles
from .mixing import Layer, Matrix, mixed, q4_k_m_bytes
from .precisions import Q8_0, Precision
from .probing import Prober, Use
from .structure import (
    custom_adapters,
    extra_token_embeddings,
    float_routers,
    is_rms_decoder,
    linear_routers,
    output_head,
    saves_itself,
    tied_modules,
    token_embeddings,
)

MODES = {"int8": 8, "int4": 4}
_GROUP_SIZES = {8: 64, 4: 32}
# A head's sensitivity differs a hundredfold among models, and its shape does not predict it.
_LEAST_HEAD_BITS = 6

Plan = Mapping[str, tuple[Precision, ...]]  # by module name, for each of its matrices


def check_mode(quantize: object) -> None:
    if quantize not in (None, *MODES):
        raise ValueError(f"quantize must be None, 'int8' or 'int4', not {quantize!r}")


def left_out(model: nn.Module, exclude: str | Iterable[str]) -> set[nn.Module]:
    """The modules that stay in float on purpose: those that `exclude` matches, and adapters."""
    chosen = _matching(model, [exclude] if isinstance(exclude, str) else list(exclude))
    for library in LIBRARIES:
        chosen.update(library.trained_modules(model))
    return chosen


def plan_quantization(
    model: nn.Module, quantize: str, excluded: set[nn.Module], *, for_gguf: bool = False
) -> Plan:
    """Choose the precisions. The plan names one module for each weight, also for a tied one.

    A plan `for_gguf` uses only that format's block types, and skips matrices whose width none
    takes.
    """
    head, tokens = output_head(model), token_embeddings(model)
    prober = Prober()
    names = {module: name for name, module in model.named_modules()}
    sensitive = {
        base_layer(module)
        for module, name in names.items()
        if name.rpartition(".")[2] in SENSITIVE_LAYERS
    }
    routers = linear_routers(model)
    tables = tokens | extra_token_embeddings(model)
    unwanted = excluded | float_routers(model) | custom_adapters(model)
    uniform: dict[nn.Module, Precision] = {}
    outer_roles: dict[nn.Module, roles.Role] = {}  # of the head and the embeddings
    for holders in tied_modules(model):
        # A tied weight is quantized in all modules that hold it, or in none.
        if unwanted.intersection(holders):
            continue
        uses = {module: prober.use_of(module) for module in holders}
        if None in uses.values() or len(set(map(is_transposed, holders))) > 1:
            continue
        first = min(holders, key=lambda m: uses[m] is Use.EMBEDDING)  # a tied head comes first
        bits = MODES[quantize]
        if for_gguf and any(matrix.shape[-1] % BLOCK for matrix in matrices(first).values()):
            continue
        if uses[first] is Use.EXPERTS:
            uniform[first] = Precision(bits, _dividing_group(first, bits))
        elif uses[first] is not Use.EMBEDDING:
            if head in holders or tokens.intersection(holders):
                outer_roles[first] = roles.HEAD
            if first in outer_roles or first in sensitive or first in routers:
                bits = 8
            uniform[first] = Precision(bits, _GROUP_SIZES[bits])
        elif tables.intersection(holders):
            uniform[first], outer_roles[first] = (
                Precision(8, _dividing_group(first, 8)),
                roles.EMBEDDINGS,
            )
    # Other models keep int4 with float offsets, since they are never saved in a format that lacks
    # them.
    if quantize == "int4" and (for_gguf or saves_itself(model)):
        return _mixed_plan(model, uniform, outer_roles, routers, for_gguf)
    return {
        names[module]: (Q8_0 if for_gguf else precision,) * len(matrix_names(module))
        for module, precision in uniform.items()
    }


def _mixed_plan(
    model: nn.Module,
    uniform: dict[nn.Module, Precision],
    outer_roles: dict[nn.Module, roles.Role],
    routers: set[nn.Module],
    for_gguf: bool,
) -> Plan:
    """Mix precisions within the bytes of `uniform`, and for a decoder within those of Q4_K_M."""
    names = {module: name for name, module in model.named_modules()}
    is_decoder = is_rms_decoder(model)
    # A layer inside an adapter goes by the adapter's name, so that adapters do not change the plan.
    known_as = {base_layer(module): name for module, name in reversed(names.items())}
    shapes = {m: _whole_shapes(m, known_as.get(m, names[m])) for m in uniform}
    inner = {
        n: s for module in uniform if module not in outer_roles for n, s in shapes[module].items()
    }
    role_of = roles.roles_of(inner, feeds_a_head=is_decoder)
    layers, uniform_bytes = {}, 0
    for module, precision in uniform.items():
        if module in routers or (module in outer_roles and not (is_decoder or for_gguf)):
            least_bits = 8
        else:
            least_bits = _LEAST_HEAD_BITS if outer_roles.get(module) is roles.HEAD else 4
        own = [
            Matrix(shape, outer_roles.get(module) or role_of[n])
            for n, shape in shapes[module].items()
        ]
        layers[names[module]] = Layer(own, least_bits)
        uniform_bytes += sum(_uniform_bytes(shape, precision, is_decoder) for shape, _ in own)
    budgets = [] if for_gguf else [float(uniform_bytes)]
    if is_decoder or for_gguf:
        budgets.append(q4_k_m_bytes(layers))
    return mixed(layers, min(budgets), for_gguf=for_gguf)


def _whole_shapes(module: nn.Module, module_name: str) -> dict[str, list[int]]:
    """The unsharded `[out, in]` shapes of a module's matrices, on which all ranks agree."""
    shapes, specs = {}, shard_specs_of(module)
    for name in matrix_names(module):
        shape = list(getattr(module, name).shape)
        if name in specs:
            shape[specs[name].dim] = specs[name].size
        if is_transposed(module):
            shape[-2:] = shape[-1], shape[-2]
        shapes[f"{module_name}.{name}".removesuffix(".weight")] = shape
    return shapes


def _uniform_bytes(shape: Sequence[int], precision: Precision, is_decoder: bool) -> int:
    *stack, rows, width = shape
    size = precision.bytes_of(rows, width)
    if is_decoder and precision.bits == 8:  # count only one scale per row
        size = min(size, Precision(8, width).bytes_of(rows, width))
    return math.prod(stack) * size


def _dividing_group(module: nn.Module, bits: int) -> int:
    """A group size that divides the widths, since a partial group takes a full one's bytes."""
    widths, usual = [matrix.shape[-1] for matrix in matrices(module).values()], _GROUP_SIZES[bits]
    return BLOCK if math.gcd(usual, *widths) == BLOCK else usual


def _matching(model: nn.Module, patterns: list[str]) -> set[nn.Module]:
    """The modules that match. A pattern matches any run of whole parts of a dotted name."""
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
    """Warn if over a tenth of the weights stayed in float without being excluded."""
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
