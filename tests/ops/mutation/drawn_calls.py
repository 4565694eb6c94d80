"""Calls that the samples did not choose, on which a mutant that passes them is tried.

Each starts as one of the sanitizers' calls of random sizes, or as a sample. Its values, magnitudes,
strides and scalars are then drawn afresh, as far as the operator accepts them.
"""

import random
from collections import defaultdict
from contextlib import suppress
from functools import cache

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from machines.ragged import MAKERS
from ops.mutation.mutants import each_tensor

from opdeck.op_builder.checks import ArgumentError
from opdeck.op_builder.selection.harness import copy_arguments, samples_of
from opdeck.ops._common.sampling import with_gaps

RAGGED_DRAWS = 25


@cache
def drawn_calls(builder):
    """The arguments of each operator's calls, by its name."""
    choices, generator = random.Random(0), torch.Generator().manual_seed(1)
    calls = defaultdict(list)
    for sample in (*_ragged(builder, generator), *samples_of(builder)):
        operator, args = builder.kernel_operators[sample.operator], sample.args
        for index, value in enumerate(args):
            for change in _changes(value, choices, generator):
                changed = (*args[:index], change(args[index]), *args[index + 1 :])
                args = changed if _accepts(operator, changed) else args
        with suppress(RuntimeError):  # some faults show only in the values
            operator.reference(*copy_arguments(args))
            calls[sample.operator].append(args)
    return calls


def _ragged(builder, generator):
    found = []

    @settings(
        max_examples=RAGGED_DRAWS,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def collect(data):
        found.extend(MAKERS[builder.NAME](data.draw, generator))

    collect()
    return found


def _changes(value, choices, generator):
    def rescaled(tensor):
        """Signs stay, since some tensors must be positive."""
        if not tensor.is_floating_point():
            return tensor
        factors = (0.5 + torch.rand(tensor.shape, generator=generator)) * magnitude
        return (tensor * factors).to(tensor.dtype)

    magnitude = choices.choice([1, 1, 1e-3, 30])
    if isinstance(value, bool):
        yield lambda _: choices.random() < 0.5
    elif isinstance(value, int) and choices.random() < 0.2:
        yield lambda _: choices.randrange(8)
    elif isinstance(value, float):
        yield lambda _: 10 ** choices.uniform(-5, -0.01)
    elif isinstance(value[0] if isinstance(value, list) and value else value, torch.Tensor):
        yield lambda tensors: each_tensor(rescaled, tensors)
        if choices.random() < 0.3:
            yield lambda tensors: each_tensor(with_gaps, tensors)


def _accepts(operator, args):
    try:
        operator.check(*args)
    except ArgumentError:
        return False
    return True
