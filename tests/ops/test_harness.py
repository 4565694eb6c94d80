"""Every op's kernels on the op's own samples. An op enrols by having a samples.py."""

import pytest
import torch

from opdeck.op_builder import _cpp, all_ops, check_kernel
from opdeck.op_builder._harness import copy_arguments, samples_of
from opdeck.op_builder._isa import runnable_levels
from opdeck.op_builder._technologies import reference_kernel

OPS = all_ops()
# The best level, the commonest one and the portable one. `make test-machines` takes the rest.
LEVELS = [
    level
    for index, level in enumerate(runnable_levels())
    if index == 0 or level.name in ("avx2", "baseline")
]
each_op = pytest.mark.parametrize("builder", OPS.values(), ids=OPS)


@each_op
def test_the_best_native_kernel_is_chosen(builder):
    kernel = builder.kernel()
    assert (kernel.name, kernel.variant, kernel.set_aside) == ("cpp", LEVELS[0].name, ())


@each_op
def test_samples_cover_every_operator(builder):
    for quick in (True, False):
        assert {s.operator for s in samples_of(builder, quick)} == set(builder._operators())


@each_op
def test_reference_against_float64(builder):
    assert check_kernel(builder, reference_kernel(builder)) > 0


@each_op
@pytest.mark.parametrize("level", LEVELS, ids=lambda level: level.name)
def test_native_kernel_against_float64(builder, level):
    kernel = _cpp.recipe(builder, level).candidate().load()
    assert set(kernel.functions) == set(builder._operators())
    assert check_kernel(builder, kernel) > 0


@each_op
def test_opcheck(builder):
    first_samples = {s.operator: s for s in reversed(list(samples_of(builder, quick=True)))}
    for name, sample in first_samples.items():
        operator = getattr(getattr(torch.ops, builder.namespace), name).default
        torch.library.opcheck(operator, copy_arguments(sample.args))
