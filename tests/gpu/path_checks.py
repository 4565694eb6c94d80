"""The paths that only the Triton kernels have, which the shared samples therefore miss."""

import itertools
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gpu.harness import DEVICE, INTERPRETED, OPS

from opdeck._utils.tensors import FLOAT_TYPES, tensors_in
from opdeck.op_builder import Kernel, Sample
from opdeck.op_builder.selection.harness import check_sample, copy_arguments, samples_of
from opdeck.ops._common.sampling import normal
from opdeck.ops.adam.samples import samples as adam
from opdeck.ops.embedding.layout import Feature
from opdeck.ops.linear import compact_samples
from opdeck.ops.linear import samples as linear
from opdeck.ops.linear.packings.compact import shape_of
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.planes import to_planes
from opdeck.ops.linear.packings.schemes import SCHEMES, TABLES
from opdeck.ops.norm import reference as norm_reference
from opdeck.ops.norm import samples as norm
from opdeck.ops.quantizer import samples as quantizer


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(1)


@pytest.mark.parametrize("width", [8192, 16384, 16385])
def test_norm_on_both_sides_of_what_fits_in_registers(harness, generator, width):
    x = normal(generator, 2, width, dtype=torch.bfloat16)
    harness.check("norm", *norm._every_operator(generator, "wide", x, torch.float32))
    far = 40000 + normal(generator, 1, width, dtype=torch.float32)
    constant = torch.full_like(far, 0.1)
    harness.check("norm", Sample("norm_forward", (far, None, None, 1e-5, False)))
    harness.check("norm", Sample("norm", (constant, None, far[0], 1e-5, False)))


@pytest.mark.parametrize("wanted", range(8))
def test_norm_backward_gives_what_is_wanted(harness, generator, wanted):
    x, grad = normal(generator, 2, 70, 1024, dtype=torch.float32)  # several tiles for a program
    _, mean, rstd = norm_reference.norm_forward(x, None, None, 1e-5, False)
    harness.check("norm", Sample("norm_backward", (grad, None, x, mean, rstd, x[0], wanted, False)))


def test_quantizer_on_random_layouts(harness, generator):
    choose = random.Random(0).choice
    seed = torch.randint(2**32, (2,), generator=generator)
    for _ in range(12):
        size = choose([1, 2, 3, 4, 6, 32, 48, 128, 1000])
        width = size * choose([1, 2, 5]) + choose([0, 0, 1, 16])
        x = normal(generator, choose([1, 5]), width + 16, dtype=choose(FLOAT_TYPES))[:, 16:]
        x = choose([x, x.contiguous()])
        options = choose([None, seed]), choose([2, 4, 8]), size, choose([True, False])
        harness.check("quantizer", *quantizer._every_operator(str(x.shape), x, *options))


@pytest.mark.parametrize(("size", "symmetric"), [(16385, False), (20000, True)])
def test_quantizer_with_groups_that_take_two_passes(harness, generator, size, symmetric):
    x = 5 + normal(generator, 2, size + 3, dtype=torch.float32)  # the last group is short
    x[1, 9000] = torch.nan
    seed = torch.randint(2**32, (2,), generator=generator)
    harness.check("quantizer", *quantizer._every_operator("long", x, seed, 4, size, symmetric))


def test_quantizer_at_the_ends_of_fp32(harness):
    x = torch.tensor([[1e-45, -1e-45], [1e-39, 3e-39], [3e38, -3e38], [-0.0, -0.0]])
    for symmetric in (True, False):
        harness.check("quantizer", Sample("quantize", (x, None, 8, 2, symmetric), exact=True))


def test_quantizer_refuses_to_write_overlapping_rows(harness):
    for x in (torch.zeros(8).expand(2, 8), torch.zeros(12).unfold(0, 8, 4)):
        with pytest.raises(RuntimeError, match="share memory"):
            harness.call("quantizer", "fake_quantize_", x, None, 8, 4, True)


def test_adam_takes_many_tensors_in_few_launches(harness, generator):
    params = [normal(generator, 1 + n % 3 * n * 5, dtype=torch.float32) for n in range(260)]
    harness.check("adam", adam.sample(generator, "260 tensors", params))
    assert not INTERPRETED or harness.interpreter.launches == 4  # two batches, each counted first


def test_adam_needs_no_table_during_a_capture(harness, generator, monkeypatch):
    from opdeck.ops._common.optimizers import triton as module

    monkeypatch.setattr(module, "is_capturing", lambda device: True)
    monkeypatch.delattr(module.programs, "many_tensors")
    harness.check("adam", adam.sample(generator, "capturing", list(torch.ones(3, 32))))


def test_adam_steps_a_parameter_twice_if_it_is_listed_twice(harness, generator):
    args = adam.sample(generator, "tied", [normal(generator, 5000, dtype=torch.float32)]).args
    results = []
    from opdeck.ops.adam.triton import adam_

    kernels = adam_, OPS["adam"].kernel_operators["adam_"].reference
    for device, kernel in zip((DEVICE, "cpu"), kernels, strict=True):
        lists = [tensors * 2 for tensors in copy_arguments(args[:7], device)]
        kernel(*lists, *args[7:])
        results.append([tensor.cpu() for tensors in lists for tensor in tensors])
    torch.testing.assert_close(*results)


def test_adam_refuses_a_tensor_without_memory(harness, generator):
    args = copy_arguments(adam.sample(generator, "freed", list(torch.ones(2, 32))).args, DEVICE)
    args[1][1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"grads\[1\] has no memory"):
        harness.kernel("adam").functions["adam_"](*args)
    assert args[0][0].eq(1).all() and args[6][0] == 4


def lookups(label):
    return [sample for sample in samples_of(OPS["embedding"]) if sample.label.startswith(label)]


@pytest.mark.parametrize("label", ["bad indices", "bad bags"])
def test_embedding_without_a_status_raises_as_the_reference_does(harness, label):
    assert lookups(label)
    for sample in lookups(label):
        args = (*sample.args[:6], None, *sample.args[7:])
        with pytest.raises(RuntimeError) as expected:
            OPS["embedding"].kernel_operators["embedding_lookup"].reference(*args)
        with pytest.raises(RuntimeError) as raised:
            harness.call("embedding", "embedding_lookup", *args)
        assert str(raised.value) == str(expected.value)


def test_embedding_stays_inside_its_tensors_whatever_the_layout_says(harness):
    weights, layout, remapping, _, _, *rest = lookups("pruned, int32")[0].args
    request = torch.tensor([1]), torch.tensor([0, 1])
    for field, value in itertools.product(Feature._fields[1:], (-(2**62), 2**20, 2**63 - 1)):
        wrong = torch.tensor([Feature(*layout[0].tolist())._replace(**{field: value})])
        with pytest.raises(RuntimeError, match="layout of feature 0"):
            harness.call(
                "embedding", "embedding_lookup", weights, wrong, remapping, *request, *rest
            )


@pytest.mark.parametrize("inputs", [2, 33])
@pytest.mark.parametrize(("bits", "group_size"), [(8, 1100), (4, 96)])
def test_linear_with_rows_of_many_blocks(harness, generator, inputs, bits, group_size):
    x = normal(generator, inputs, 1100, dtype=torch.float32)
    layout = Layout(17, 1100, bits, group_size)
    sample = next(linear._every_operator(generator, "long rows", x, layout))
    harness.check("linear", sample, *linear.on_planes(sample))


@pytest.mark.parametrize("inputs", [1, 9, 33, 130])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "group_size"), [(8, 1024), (8, 64), (4, 32)])
def test_linear_on_planes_with_every_tile(harness, generator, inputs, dtype, bits, group_size):
    x, layout = normal(generator, inputs, 1024, dtype=dtype), Layout(130, 1024, bits, group_size)
    harness.check(
        "linear", *linear.on_planes(next(linear._every_operator(generator, "", x, layout)))
    )


@pytest.mark.parametrize(("bits", "group_size"), [(8, 200), (8, 64), (4, 32)])
@pytest.mark.parametrize(
    ("inputs", "dtype"),
    [*((2, dtype) for dtype in FLOAT_TYPES), *((27, t) for t in FLOAT_TYPES[1:])],
)
def test_linear_without_tensor_cores(
    harness, generator, monkeypatch, inputs, dtype, bits, group_size
):
    monkeypatch.setattr("opdeck.ops.linear.triton.products.has_tensor_cores", lambda: False)
    x, layout = normal(generator, inputs, 200, dtype=dtype), Layout(20, 200, bits, group_size)
    x[0] *= 1e6 if dtype is torch.bfloat16 else 1  # beyond fp16
    for sample in linear._every_operator(generator, "", x, layout):
        for call in linear.on_planes(sample):
            harness.check("linear", call)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_linear_on_planes_reads_every_code_exactly(harness, bits, dtype):
    codes = (torch.arange(256) % 2**bits - 128 * (bits == 8)).expand(16, -1).roll(3, 1)
    ones, layout = torch.ones(16, 1), Layout(16, 256, bits, 256)
    parts = to_planes(Codes(codes.to(torch.int8), ones, None if bits == 8 else ones * 0), layout)
    x = torch.eye(256, dtype=dtype) * 127  # which rounding to int8 leaves as it is
    y = harness.call("linear", "planar_linear", x, *parts, None, *layout)
    assert torch.equal(y.cpu(), (codes.T * 127).to(dtype))


@pytest.mark.parametrize(
    ("packing", "sizes", "inputs", "dtype"),
    [
        ("offsets, multiples", (5, 16), 2, torch.float32),
        ("iq4, multiples", (4, 32), 2, torch.bfloat16),
        ("zero points, float16", (8, 64), 2, torch.float16),
        ("signed, multiples", (6, 16), 27, torch.bfloat16),
    ],
)
def test_compact_tiles_without_tensor_cores(
    harness, generator, monkeypatch, packing, sizes, inputs, dtype
):
    monkeypatch.setattr("opdeck.ops.linear.triton.products.has_tensor_cores", lambda: False)
    x, layout = normal(generator, inputs, 300, dtype=dtype), Layout(20, 300, *sizes)
    for sample in compact_samples.every_operator(generator, "", x, layout, SCHEMES[packing]):
        for call in compact_samples.on_device(sample):
            harness.check("linear", call)


@pytest.mark.parametrize("packing", SCHEMES)
def test_compact_rows_of_any_bytes_are_the_references(harness, generator, packing):
    """So with every code, and with scales that are subnormal, infinite or NaN."""
    scheme = SCHEMES[packing]
    layout = Layout(32, 288, 4 if scheme.levels in TABLES else 6, 16)
    weight = torch.randint(256, shape_of(layout, scheme), generator=generator, dtype=torch.uint8)
    args = (weight, torch.arange(32), torch.float32, *layout, *map(int, scheme))
    harness.check("linear", Sample("compact_rows", args, exact=True))


@pytest.mark.parametrize(
    "op", ["norm", "activation", "rotary", "attention", "paged_attention", "linear"]
)
def test_a_planned_call_serves_other_tensors_of_that_description(harness, op, monkeypatch):
    functions, planned = harness.kernel(op).functions, 0
    for sample in samples_of(OPS[op], quick=True):
        if function := functions.get(sample.operator):
            first = copy_arguments(sample.args, DEVICE)
            for tensor in filter(torch.is_floating_point, tensors_in(first)):
                tensor.zero_()
            function(*first)
            with monkeypatch.context() as patch:
                operator, checks = OPS[op].kernel_operators[sample.operator], []
                patch.setattr(operator, "check", partial(noting, checks, operator.check))
                check_sample(OPS[op], Kernel("triton", functions), sample)
            planned += not checks
    assert planned


def noting(calls, function, *args):
    calls.append(args)
    return function(*args)


@pytest.mark.parametrize("chosen", ["any", "one", "all but one"])
def test_linear_experts_with_many_rows(harness, generator, chosen):
    x = normal(generator, 19, 40, dtype=torch.float32)
    *_, sample, _ = linear._every_operator(generator, chosen, x, Layout(17, 40, 4, 32))
    rows, stack, choices, *layout = sample.args
    choices = {"any": choices, "one": choices * 0 + 1, "all but one": choices // 2 * 2}[chosen]
    sample = replace(sample, args=(rows, stack, choices, *layout))
    harness.check("linear", sample, *linear.on_planes(sample))


def test_linear_passes_a_nan_through_its_dot(harness, generator):
    x = normal(generator, 9, 64, dtype=torch.float32)
    x[3, 40] = torch.inf
    sample = next(linear._every_operator(generator, "inf", x, Layout(16, 64, 4, 32)))
    harness.check("linear", sample, *linear.on_planes(sample))


@pytest.mark.skipif(not INTERPRETED, reason="a failed assertion on a GPU ends its context")
@pytest.mark.parametrize("index", [-1, 20, 2**40])
def test_linear_reports_a_bad_row_without_reading_it(harness, generator, index):
    *_, sample = linear._every_operator(generator, "", torch.ones(1, 32), Layout(20, 32, 8, 32))
    sample = replace(sample, args=(sample.args[0], torch.tensor([0, index]), *sample.args[2:]))
    for each in (sample, *linear.on_planes(sample)):
        with pytest.raises(RuntimeError, match="out of range for 20 rows"):
            harness.call("linear", each.operator, *each.args)


def test_rotary_with_heads_wider_than_a_block(harness, generator):
    qkv = normal(generator, 1, 2, 3 * 2100, dtype=torch.float32)
    cos, sin = normal(generator, 2, 1, 2, 2100, dtype=torch.float32)
    harness.check("rotary", Sample("split_rotary", (qkv, cos, sin, 1, 1)))


@pytest.mark.parametrize("masked", ["none", "most", "all"])
def test_attention_joins_the_programs_that_share_a_head(harness, generator, masked):
    query, key, value = (normal(generator, 1, 2, n, 80, dtype=torch.float32) for n in (1, 450, 450))
    counted = torch.arange(450).view(1, 1, 1, -1) >= {"none": 0, "most": 440, "all": 450}[masked]
    args = (query, key[:, :1], value.mT.contiguous().mT[:, :1], counted, 1.5)
    harness.check("attention", Sample("decode_attention", args))
    assert not INTERPRETED or harness.interpreter.launches == 2


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter shows its loads")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("group", [1, 3, 20])
def test_attention_reads_a_shared_head_once(harness, generator, dtype, group):
    query = normal(generator, 1, 2 * group, 1, 64, dtype=dtype)
    cache = normal(generator, 2, 1, 2, 70, 64, dtype=dtype)
    harness.interpreter.loaded = []
    harness.kernel("attention").functions["decode_attention"](query, *cache, None, 0.125)
    addresses, counts = np.unique(np.concatenate(harness.interpreter.loaded), return_counts=True)
    in_cache = (addresses >= cache.data_ptr()) & (addresses < cache.data_ptr() + cache.nbytes)
    assert counts[in_cache].tolist() == [1] * cache.numel()


@pytest.mark.parametrize(("group", "size"), [(71, 64), (20, 256), (3, 2100)])
def test_attention_with_more_heads_than_a_program_holds(harness, generator, group, size):
    query = normal(generator, 1, 2 * group, 1, size, dtype=torch.float16)
    key, value = normal(generator, 2, 1, 2, 5, size, dtype=torch.float16)
    harness.check("attention", Sample("decode_attention", (query, key, value, None, size**-0.5)))


@pytest.mark.parametrize("softcap", [1e7, float("inf")])
def test_attention_with_a_huge_soft_cap(harness, generator, softcap):
    query, key, value = (normal(generator, 1, 2, n, 16, dtype=torch.float32) for n in (1, 9, 9))
    args = (query, key, value, None, 0.25, softcap, None)
    harness.check("attention", Sample("adjusted_decode_attention", args))
    *args, _, sinks = paged_call(generator, 3, 2, 16, torch.float32)
    harness.check("paged_attention", Sample("paged_attention", (*args, softcap, sinks)))


def paged_call(generator, length, group, size, dtype):
    """Two sequences in pages of 8 tokens, with 37 and 24 of them."""
    query = normal(generator, 2, group, length, size, dtype=dtype)
    keys, values = normal(generator, 2, 10, 1, 8, size, dtype=dtype)
    table = torch.randperm(10, generator=generator).view(2, 5)
    ends = torch.tensor([[37], [24]]) - torch.arange(length).flip(0)
    return [query, keys, values, table, ends - 30, ends, size**-0.5, 0.0, None]


@pytest.mark.parametrize(("length", "group", "size"), [(1, 71, 64), (3, 71, 64), (2, 3, 300)])
def test_paged_attention_with_more_than_a_program_holds(harness, generator, length, group, size):
    args = paged_call(generator, length, group, size, torch.float16)
    harness.check("paged_attention", Sample("paged_attention", tuple(args)))


@pytest.mark.skipif(not INTERPRETED, reason="a failed assertion on a GPU ends its context")
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(("argument", "index"), [(3, -1), (3, 10), (5, 41), (5, 2**62)])
def test_paged_attention_reports_a_bad_index(harness, generator, length, argument, index):
    args = paged_call(generator, length, 2, 16, torch.float32)
    args[argument][1, 0] = index
    with pytest.raises(RuntimeError, match="out of range for the table or its pages"):
        harness.call("paged_attention", "paged_attention", *args)


@pytest.mark.skipif(not INTERPRETED, reason="a failed assertion on a GPU ends its context")
@pytest.mark.parametrize("slot", [-1, 80, 2**62])
def test_a_bad_slot_is_reported_and_not_written(harness, slot):
    pages, new = torch.zeros(10, 1, 8, 16), torch.ones(1, 1, 1, 16)
    with pytest.raises(RuntimeError, match="out of range for 80 slots"):
        harness.call(
            "paged_attention", "write_pages_", pages, pages, new, new, torch.tensor([[slot]])
        )
