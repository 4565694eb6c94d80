"""Every op under the sanitizers, on buffers of exactly their size, called and in a graph."""

import dataclasses
import re

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from machines.disturb import damaged, relaid
from machines.hosted import Crashed, Machine, Refused, cpu_operators
from machines.ragged import MAKERS, ragged_samples

from opdeck._utils.tensors import tensors_in
from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.build.isa import runnable_levels
from opdeck.op_builder.selection.harness import check_sample, copy_arguments, samples_of
from opdeck.ops.replay.reference import Function

OPS = all_ops()
# clang, unlike g++, checks the lanes of AVX-512's masked loads and stores.
SANITIZED = Machine(
    "clang++",
    ("-fsanitize=address,undefined", "-O1", "-g1", "-DSANITIZED"),
)
THREAD_SANITIZED = Machine("clang++", ("-fsanitize=thread", "-O1", "-g1"))
# One level for each width of vector.
LEVELS = {
    level.name: level
    for index, level in enumerate(runnable_levels())
    if index == 0 or level.name in ("avx2", "baseline")
}
EXAMPLES = 400
# What a kernel may ask of a tensor that it writes, or that is too large to copy.
LAYOUT_DEMAND = re.compile("contiguous|aligned|multiple of|strides")

WAYS = {name: (op, False) for name, op in OPS.items()} | {
    f"{name}_replayed": (op, True)
    for name, op in OPS.items()
    if any(operator.replayable for operator in op.kernel_operators.values())
}

each_op = pytest.mark.parametrize(("builder", "replayed"), WAYS.values(), ids=WAYS)
each_level = pytest.mark.parametrize("level", LEVELS.values(), ids=LEVELS)


def valid_samples(builder):
    served = [s for s in samples_of(builder) if s.operator in cpu_operators(builder)]
    own = [s for s in served if sum(t.numel() for t in tensors_in(s.args)) < 50_000]
    listed = st.integers(0, len(own) - 1).map(own.__getitem__)
    return ragged_samples(builder.NAME) | listed if builder.NAME in MAKERS else listed


def describe(operator, args):
    def short(value):
        if isinstance(value, (list, tuple)):
            return [short(item) for item in value]
        if isinstance(value, torch.Tensor):
            return value.dtype, list(value.shape), value.stride(), value.storage_offset()
        return value

    note(f"{operator}{short(args)}")


@each_op
@each_level
def test_samples(builder, replayed, level):
    with SANITIZED.kernel(builder, level, replayed) as kernel:
        assert check_kernel(builder, kernel) > 0


@each_op
def test_threads_do_not_race(builder, replayed):
    with THREAD_SANITIZED.kernel(builder, runnable_levels()[0], replayed) as kernel:
        assert check_kernel(builder, kernel) > 0


def test_a_race_is_caught():
    """The control: every row of the output is the same memory."""
    x = torch.ones(300, 1000)
    out = torch.ones(1000).expand_as(x)
    caught = pytest.raises(Crashed, match="ThreadSanitizer")
    with caught, THREAD_SANITIZED.kernel(OPS["replay"], LEVELS["baseline"]) as kernel:
        kernel.functions["elementwise_"](out, x, x, int(Function.ADD))


@each_op
@each_level
def test_ragged_shapes_strides_and_offsets_give_right_values(builder, replayed, level):
    samples = valid_samples(builder)

    @settings(max_examples=EXAMPLES)
    @given(st.data())
    def check(data):
        sample = data.draw(samples)
        describe(sample.operator, sample.args)
        check_sample(builder, kernel, sample)
        moved = dataclasses.replace(sample, args=relaid(data.draw, sample.args))
        describe(sample.operator, moved.args)
        try:
            check_sample(builder, kernel, moved)
        except Refused as refusal:
            assert LAYOUT_DEMAND.search(str(refusal))

    with SANITIZED.kernel(builder, level, replayed) as kernel:
        check()


@each_op
@each_level
def test_bad_sizes_and_indices_touch_no_other_memory(builder, replayed, level):
    samples = valid_samples(builder)
    refusals = []

    @settings(max_examples=2 * EXAMPLES)
    @given(st.data())
    def check(data):
        sample = data.draw(samples)
        schema = getattr(getattr(torch.ops, builder.namespace), sample.operator).default._schema
        args = damaged(data.draw, schema, sample.args)
        describe(sample.operator, args)
        try:
            kernel.functions[sample.operator](*copy_arguments(args))
        except Refused as refusal:
            assert str(refusal).startswith(("opdeck: ", "opdeck failed: "))
            refusals.append(refusal)

    with SANITIZED.kernel(builder, level, replayed) as kernel:
        check()
    assert refusals


@each_level
def test_a_read_past_the_end_is_caught(level):
    """The control: a tensor that claims two more values than its storage holds."""
    x = torch.ones(1, 38)
    x.untyped_storage().resize_(36 * x.element_size())
    caught = pytest.raises(Crashed, match="AddressSanitizer")
    with caught, SANITIZED.kernel(OPS["activation"], level) as kernel:
        kernel.functions["gated_silu"](x)
