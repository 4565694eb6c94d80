"""Every configuration that tuning can choose, and the choice itself, on the real kernels."""

import sys
from unittest import mock

import pytest
import torch
from gpu.harness import DEVICE, INTERPRETED, OPS
from gpu.tuned import (
    BF16,
    FP16,
    FP32,
    OWNERS,
    Q4_K,
    Q6_K,
    TUNERS,
    attention,
    example,
    norm,
    op_of,
    planar,
    products,
    real_classes,
    tiled,
)

from opdeck.op_builder import Sample, Tuner
from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.gpu.tuning import clock, records
from opdeck.op_builder.selection.harness import copy_arguments
from opdeck.ops._common.sampling import normal
from opdeck.ops._common.tensor_cores import has_tensor_cores
from opdeck.ops.linear import compact_samples
from opdeck.ops.linear import samples as linear
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.ops.linear.triton import dequantized

SMALL_CLASSES = [
    ("attention", attention.Shapes(BF16, 4, 1, 64, True, 1, 256)),
    ("planes", products.Shapes(FP16, 256, 32, 128, (4, 32, BF16), 2)),
    ("compact", products.Shapes(FP16, 256, 32, 64, (Q4_K, Q6_K), 2)),
    ("norm", norm.Shapes(FP32, False, (FP32, FP32), 512, 16)),
]
CLASSES = SMALL_CLASSES if INTERPRETED else [*SMALL_CLASSES, *real_classes()]
pytestmark = pytest.mark.skipif(not has_tensor_cores(), reason="such a card has other tiles")


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(1)


@pytest.fixture(autouse=True)
def tuners(monkeypatch, tmp_path):
    """New ones with an empty cache, for calls of any size."""
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("OPDECK_TUNING", raising=False)
    for module in (attention, products, norm):
        monkeypatch.setattr(module, "_SMALLEST_TUNED", 1)
    for op, usual in TUNERS.items():
        anew = Tuner(usual.operator, usual.configurations, usual.example)
        monkeypatch.setattr(OWNERS[op], "tuner", anew)


def check_each_configuration(harness, op, sample):
    """Returns the names of those that ran. torch's attention is held to a vendor's tolerance."""
    names, ran = None, []

    def choose(shapes, device):
        nonlocal names
        functions = TUNERS[op].configurations(shapes)
        names = [name for name in functions if (op, name) != ("attention", "torch")]
        ran.append(names[len(ran)])
        return functions[ran[-1]]

    with mock.patch.object(OWNERS[op].tuner, "choose", choose):
        while ran != names:
            count = len(ran)
            harness.check(op_of(op), sample)
            assert len(ran) == count + 1
    return ran


def tiles_in(launch):
    products = [call.args for call in launch.call_args_list if "num_warps" in call.kwargs]
    return ["{}x{}/{}".format(*args[-4:-1]) for args in products]


@pytest.mark.parametrize(("inputs", "count"), [(3, 3), (17, 3), (33, 3), (130, 4)])
@pytest.mark.parametrize(
    ("dtype", "bits", "group_size"),
    [(BF16, 4, 32)]
    if INTERPRETED
    else [(BF16, 4, 32), (FP16, 4, 128), (BF16, 8, 288), (FP16, 8, 32)],
)
def test_each_product(harness, generator, monkeypatch, inputs, count, dtype, bits, group_size):
    monkeypatch.setattr(dequantized, "_MAX_WEIGHTS", 96 * 288)  # so in two pieces
    launch = mock.Mock(side_effect=planar.launch)
    monkeypatch.setattr(planar, "launch", launch)
    x, layout = normal(generator, inputs, 288, dtype=dtype), Layout(130, 288, bits, group_size)
    _, fused, *_ = linear._every_operator(generator, "", x, layout)
    ran = check_each_configuration(harness, "planes", *linear.on_planes(fused))
    assert len(ran) == count and tiles_in(launch) == [name for name in ran if name != "torch"]
    assert inputs < 130 or {"128x128/1", "torch"} < set(ran)


@pytest.mark.parametrize(("inputs", "count"), [(3, 3), (17, 3), (33, 3), (130, 4)])
def test_each_product_on_compact_tiles(harness, generator, monkeypatch, inputs, count):
    monkeypatch.setattr(dequantized, "_MAX_WEIGHTS", 32 * 288)  # so in two pieces
    monkeypatch.setattr(tiled, "launch", launch := mock.Mock(side_effect=tiled.launch))
    x, layout = normal(generator, inputs, 288, dtype=BF16), Layout(40, 288, 5, 32)
    first, *_ = compact_samples.every_operator(
        generator, "", x, layout, SCHEMES["offsets, multiples"]
    )
    ran = check_each_configuration(harness, "compact", *compact_samples.on_device(first))
    assert len(ran) == count and tiles_in(launch) == [name for name in ran if name != "torch"]


@pytest.mark.parametrize(("dtype", "group", "count"), [(BF16, 3, 4), (FP16, 1, 3), (FP32, 2, 2)])
def test_each_attention(harness, generator, dtype, group, count):
    query = normal(generator, 1, group, 1, 72, dtype=dtype)
    key, value = normal(generator, 2, 1, 1, 530, 72, dtype=dtype)
    mask = normal(generator, 1, 1, 1, 530, dtype=dtype) > 0
    sample = Sample("decode_attention", (query, key, value, mask, 0.2))
    assert len(check_each_configuration(harness, "attention", sample)) == count


def test_no_attention_is_spoiled_by_the_unfilled_part_of_a_cache(harness):
    op, shapes = SMALL_CLASSES[0]
    shapes = shapes._replace(tokens=8)
    query, key, value, mask, scale = args = example(op, shapes).args
    expected = TUNERS[op].operator.reference(*args)
    key, value = (cache.masked_fill(~mask.mT, torch.nan) for cache in (key, value))
    for function in TUNERS[op].configurations(shapes).values():
        actual = function(*copy_arguments((query, key, value, mask, scale), DEVICE))
        torch.testing.assert_close(actual.cpu(), expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize(("width", "rms"), [(768, False), (16385, True)])
def test_each_norm(harness, generator, width, rms):
    x, weight = normal(generator, 3, width, dtype=FP32), normal(generator, width, dtype=FP32)
    sample = Sample("norm", (x, weight, None if rms else -weight, 1e-5, rms))
    assert len(check_each_configuration(harness, "norm", sample)) == 4


def prefer_torch(monkeypatch):
    """A clock by which torch's op is the fastest."""

    def seconds(call):
        function = getattr(call.func, "func", call.func)
        return 1.0 if function.__name__ in ("call_torch", "_by_vendor") else 2.0

    monkeypatch.setattr(clock, "has_clock", lambda device: True)
    monkeypatch.setattr(clock, "DeviceClock", lambda device: seconds)


def records_of(op):
    return records.records_of(type(OPS[op_of(op)])(target_for(DEVICE)))


@pytest.mark.parametrize(("op", "shapes"), CLASSES, ids=str)
def test_a_trial_passes_and_times_every_configuration(harness, monkeypatch, op, shapes):
    if INTERPRETED:
        prefer_torch(monkeypatch)
    OWNERS[op].tuner.choose(shapes, torch.empty(0, device=DEVICE).device)
    (record,) = records_of(op)
    print(record)
    assert record.set_aside == {}
    assert list(record.seconds) == list(TUNERS[op].configurations(shapes))
    assert all(seconds > 0 for seconds in record.seconds.values())


def python_calls(function, *args):
    """The names of opdeck's functions that it runs."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("opdeck."):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize(("op", "shapes"), SMALL_CLASSES, ids=str)
def test_a_plan_holds_torchs_op_until_results_must_be_deterministic(
    harness, monkeypatch, op, shapes
):
    prefer_torch(monkeypatch)
    sample = example(op, shapes)
    function, args = (
        harness.kernel(op_of(op)).functions[sample.operator],
        copy_arguments(sample.args, DEVICE),
    )
    first = function(*args)
    assert [record.chosen for record in records_of(op)] == ["torch"]
    again = python_calls(function, *copy_arguments(sample.args, DEVICE))
    assert "step" in again and not {"choose", "check", "launch"} & set(again)
    with torch.autocast(DEVICE):
        assert torch.equal(function(*copy_arguments(sample.args, DEVICE)), first)

    torch.use_deterministic_algorithms(True)
    try:
        fixed = python_calls(function, *args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "launch" in fixed and "step" not in fixed


def test_a_growing_cache_is_tuned_a_few_times():
    query = torch.empty(1, 32, 1, 128, device="meta")
    caches = (torch.empty(1, 8, tokens, 128, device="meta") for tokens in range(1, 200_000, 97))
    assert len({attention._class_of(query, cache, None) for cache in caches}) == 4
