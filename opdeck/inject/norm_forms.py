"""The variants of layer norm and RMS norm that opdeck's kernels can compute."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from .calls import Call, TensorSpec, names_in_methods

_LARGEST_EPSILON = 0.1


class Gating(NamedTuple):
    is_first: bool
    is_sigmoid: bool


class Operators(NamedTuple):
    """The two norm operators: either the kernels or their references."""

    norm: Callable[..., Tensor]
    gated_norm: Callable[..., Tensor]


class NormForm(NamedTuple):
    eps: float
    group_size: int
    is_rms: bool
    gating: Gating | None
    weight: str | None  # the name of the module's tensor
    bias: str | None
    adds_one: bool  # to the weight

    def compute(
        self, operators: Operators, module: object, x: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        """The result has the dtype of `x`, or a wider one."""
        weight = getattr(module, self.weight) if self.weight else None
        if weight is not None and self.adds_one:
            weight = weight.float() + 1
        if gate is not None and self.gating:
            if gate.dtype is not x.dtype:
                x, gate = x.float(), gate.float()
            return operators.gated_norm(x, gate, weight, self.eps, self.group_size, *self.gating)
        if self.group_size == x.shape[-1]:
            bias = getattr(module, self.bias) if self.bias else None
            return operators.norm(x, weight, bias, self.eps, self.is_rms)
        groups = x.float().unflatten(-1, (-1, self.group_size))
        normed = operators.norm(groups, None, None, self.eps, self.is_rms).flatten(-2)
        return normed if weight is None else normed * weight


def forms_for(call: Call, width: int, *, is_gated: bool) -> Iterator[NormForm]:
    """Every variant that the module's attributes allow. A trial then finds the one that matches."""
    tensors = tensors_of(call)
    if len(tensors) > 2 or any((t.dimensions, t.width) != (1, width) for t in tensors.values()):
        return
    divisors = [n for n in sizes_in(call) if width % n == 0]
    groups = dict.fromkeys([width, *divisors, *(width // n for n in divisors)])
    gatings = [Gating(*how) for how in itertools.product((False, True), repeat=2)]
    for names in itertools.permutations(tensors):
        weight, bias = (*names, None, None)[:2]
        for eps, group_size, is_rms, gating, adds_one in itertools.product(
            epsilons_in(call),
            groups,
            (True, False),
            gatings if is_gated else [None],
            (False, True) if weight else (False,),
        ):
            is_plain = not is_gated and group_size == width
            if is_plain or (is_rms and bias is None):
                yield NormForm(eps, group_size, is_rms, gating, weight, bias, adds_one)


def tensors_of(call: Call) -> Mapping[str, TensorSpec]:
    return {name: value for name, value in call.attributes if isinstance(value, TensorSpec)}


def epsilons_in(call: Call) -> list[float]:
    """The small numbers among the module's attributes, and in its code."""
    constants = names_in_methods(call.kind.__mro__, call.forward)
    values = [*constants, *(value for _, value in call.attributes), *call.arguments]
    return sorted({v for v in values if isinstance(v, float) and 0 < v <= _LARGEST_EPSILON})


def sizes_in(call: Call) -> list[int]:
    """The module's attributes that may be a width, a group's size or a count of groups."""
    values = [value for _, value in call.attributes if not isinstance(value, TensorSpec)]
    values += [value[-1] for value in values if isinstance(value, tuple) and value]
    return [value for value in values if type(value) is int and value > 1]
