"""Distributes int4's byte budget among a model's matrices, to minimize their weighted noise.

It looks at names and shapes only. So the plan is the same for a model that is not loaded yet, under
an adapter, and on each rank of a tensor-parallel model.

For Llama 3's 8B shape it gives 4.9 bits per weight: 6 bits for the head, `k_proj`, `v_proj` and the
last feed-forward block, 5 for `q_proj` and the outer blocks' `o_proj` and `down_proj`, and 4 for
the rest.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from .precisions import Choice, Precision, gguf_choices, own_choices, q4_k_m_bits
from .roles import Role


class Matrix(NamedTuple):
    shape: Sequence[int]  # of a matrix or a stack
    role: Role


class Layer(NamedTuple):
    """Its matrices get the same bits, since a saved folder has one setting for them."""

    matrices: Sequence[Matrix]
    least_bits: int


class _Step(NamedTuple):
    precisions: tuple[Precision, ...]
    error: float  # the quantization noise, weighted by each matrix's sensitivity
    bytes: int


def q4_k_m_bytes(layers: Mapping[str, Layer]) -> float:
    return sum(
        math.prod(shape) * q4_k_m_bits(shape[-1], is_favoured=role.is_favoured) / 8
        for layer in layers.values()
        for shape, role in layer.matrices
    )


def mixed(
    layers: Mapping[str, Layer], budget: float, *, for_gguf: bool
) -> dict[str, tuple[Precision, ...]]:
    """Start each layer at its fewest bits, then apply the upgrades that gain most per byte."""
    options = {name: _options(layer, for_gguf) for name, layer in layers.items()}
    taken = {name: steps[0] for name, steps in options.items()}
    spare = budget - sum(step.bytes for step in taken.values())
    upgrades = [(name, *pair) for name, steps in options.items() for pair in pairwise(steps)]
    upgrades.sort(key=lambda upgrade: _error_per_byte(*upgrade[1:]))
    for name, low, high in upgrades:
        if taken[name] is low and (cost := high.bytes - low.bytes) <= spare:
            taken[name], spare = high, spare - cost
    return {name: step.precisions for name, step in taken.items()}


def _error_per_byte(low: _Step, high: _Step) -> float:
    """The change in error for each added byte, which is negative."""
    return (high.error - low.error) / (high.bytes - low.bytes)


def _options(layer: Layer, for_gguf: bool) -> list[_Step]:
    """The precisions that a layer can have, from the smallest up."""

    def choices(matrix: Matrix) -> dict[int, Choice]:
        rows, width = matrix.shape[-2:]
        if for_gguf:
            found = gguf_choices(rows, width)
        else:
            found = own_choices(rows, width, keeps_whole_rows=matrix.role.keeps_whole_rows)
        return {choice.precision.bits: choice for choice in found}

    by_bits, steps = [choices(matrix) for matrix in layer.matrices], []
    for bits in by_bits[0]:
        if bits >= layer.least_bits and all(bits in each for each in by_bits):
            pairs = [(m, each[bits]) for m, each in zip(layer.matrices, by_bits, strict=True)]
            error = sum(matrix.role.sensitivity * choice.noise for matrix, choice in pairs)
            size = sum(math.prod(matrix.shape[:-2]) * choice.bytes for matrix, choice in pairs)
            steps.append(_Step(tuple(choice.precision for _, choice in pairs), error, size))
    return steps
