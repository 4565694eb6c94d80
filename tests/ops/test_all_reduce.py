"""The shared-memory all-reduce, on real processes."""

import os
import signal
import stat
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from parallel import rank_checks

from opdeck.op_builder import create_op_builder
from opdeck.ops import all_reduce_sum
from opdeck.ops.all_reduce import layout
from opdeck.ops.all_reduce import segment as _segment
from opdeck.ops.all_reduce.channel import SLOT_BYTES, channel_of
from opdeck.ops.all_reduce.functions import gather_last_dim

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="its ranks share no memory")
checks = rank_checks.RankChecks(__name__)


def run_checks(labels):
    return rank_checks.run(checks, labels)


def one_for_each_rank(*shape, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for _ in range(dist.get_world_size())]


def without_the_process_group():
    assert channel_of(dist.group.WORLD) is not None
    return mock.patch.multiple(dist, all_reduce=None, all_gather=None)


@checks.on(2, 5, each=[torch.float32, torch.bfloat16, torch.float16])
def sums_in_fp32_in_the_order_of_the_ranks(dtype):
    for count in (0, 1, 768, 1001, SLOT_BYTES + 3):
        parts = one_for_each_rank(count, dtype=dtype)
        mine = parts[dist.get_rank()].clone()
        with without_the_process_group():
            total = all_reduce_sum(mine)
        assert torch.equal(total, sum(part.float() for part in parts).to(dtype))
        assert torch.equal(mine, parts[dist.get_rank()])


@checks.on(2, 5)
def gathers_uneven_widths():
    for rows, unit in [(0, 3), (3, 1), (40, 9000)]:  # the last takes several steps
        widths = [unit * rank for rank in range(dist.get_world_size())]
        parts = [torch.randn(2, rows, width) for width in widths]
        with without_the_process_group():
            joined = gather_last_dim(parts[dist.get_rank()], widths, None)
        assert torch.equal(joined, torch.cat(parts, dim=-1))


@checks.on(2, 5)
def many_steps_with_more_ranks_than_cores():
    ranks, process = dist.get_world_size(), psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        for step in range(500):
            if step % 97 == dist.get_rank():
                time.sleep(0.01)  # long enough for the others to fall asleep
            total = all_reduce_sum(torch.full((700,), float(step + dist.get_rank())))
            assert (total == ranks * step + sum(range(ranks))).all()
    finally:
        process.cpu_affinity(cores)


@checks.on(5)
def groups_have_memory_of_their_own():
    groups = [dist.new_group([0, 2, 4]), dist.new_group([1, 3])]
    rank = dist.get_rank()
    assert all_reduce_sum(torch.tensor(float(rank)), groups[rank % 2]) == [6, 4][rank % 2]
    with pytest.raises(RuntimeError, match="no such process group"):
        all_reduce_sum(torch.ones(1), groups[1 - rank % 2])


@checks.on(2)
def strided_inputs_and_gradients():
    parts = one_for_each_rank(4, 6)
    x = parts[dist.get_rank()].clone().requires_grad_()
    total = all_reduce_sum(x.t())
    assert torch.equal(total, sum(parts).t())
    total.backward(parts[0].t())
    assert torch.equal(x.grad, parts[0])


@checks.on(2, each=[torch.float32, torch.float64])
def a_second_derivative_is_refused(dtype):
    x = torch.ones(3, dtype=dtype, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(all_reduce_sum(x).square().sum(), x, create_graph=True)


@checks.on(2)
def a_compiled_sum_has_the_same_values_and_gradient():
    def loss(x):
        return all_reduce_sum(x.sin().t()).square().sum()

    x = one_for_each_rank(4, 6)[dist.get_rank()].requires_grad_()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    ours, theirs = ((y, *torch.autograd.grad(y, x)) for y in (compiled(x), loss(x)))
    torch.testing.assert_close(ours, theirs)


@checks.on(2)
def other_dtypes_and_very_wide_rows_take_the_process_group():
    assert all_reduce_sum(torch.tensor(2**60 + dist.get_rank())) == 2**61 + 1
    parts = [torch.randn(2, width) for width in (SLOT_BYTES // 4 + 1, 5)]
    joined = gather_last_dim(parts[dist.get_rank()], [p.shape[1] for p in parts], None)
    assert torch.equal(joined, torch.cat(parts, dim=-1))


@checks.on(2, each=["another host", "no native kernel"])
def one_rank_that_cannot_join_sends_all_to_the_process_group(cause):
    group, parts = dist.new_group(), one_for_each_rank(10)
    fault = {
        "another host": mock.patch.object(_segment, "_name", lambda token: "opdeck-elsewhere"),
        "no native kernel": mock.patch.dict(os.environ, OPDECK_KERNELS="reference"),
    }[cause]
    with fault if dist.get_rank() else mock.patch.dict({}):
        assert channel_of(group) is None
    create_op_builder("all_reduce").kernel()
    assert torch.equal(all_reduce_sum(parts[dist.get_rank()], group), sum(parts))


def the_memory_is_private_and_has_no_name():
    all_reduce_sum(torch.ones(1), dist.new_group())
    files = [
        path
        for path in Path("/proc/self/fd").iterdir()
        if path.exists() and os.readlink(path).startswith("/memfd:opdeck-")
    ]
    assert files
    assert {(stat.S_IMODE(s.st_mode), s.st_nlink) for s in map(os.stat, files)} == {(0o600, 0)}


if sys.platform == "linux":
    checks.on(2)(the_memory_is_private_and_has_no_name)


@checks.on(2, each={"shapes": (3, torch.float16), "dtypes": (4, torch.bfloat16)})
def ranks_that_disagree_get_an_error(other):
    group = dist.new_group()
    size, dtype = other if dist.get_rank() else (4, torch.float16)
    with pytest.raises(RuntimeError, match="same shapes and dtypes"):
        all_reduce_sum(torch.ones(size, dtype=dtype), group)


@checks.on(2)
def a_missing_rank_times_out_with_its_group():
    group = dist.new_group(timeout=timedelta(seconds=321))
    channel = channel_of(group)
    assert channel._timeout == 321
    channel._timeout = 0.3
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"rank 1 did not arrive within 0\.3 s"):
            all_reduce_sum(torch.ones(1), group)
        with pytest.raises(RuntimeError, match="out of step"):
            all_reduce_sum(torch.ones(1), group)


@checks.on(2)
def a_wait_can_be_interrupted_and_a_long_one_still_sums():
    abandoned = dist.new_group()
    channel_of(abandoned)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.4, signal.raise_signal, (signal.SIGINT,)).start()
            all_reduce_sum(torch.ones(1), abandoned)
    assert all_reduce_sum(torch.ones(1)) == 2


test_on_ranks = checks.as_test()


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_distributed"):
        all_reduce_sum(torch.ones(1))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rank": 1}, "rank 1 is not one of 1"),
        ({"step": 3}, "does not follow"),
        ({"x": torch.ones(17), "out": torch.ones(17)}, "a slot holds 64"),
        ({"out": torch.ones(3)}, "out must have shape"),
        ({"out": torch.ones(4).half()}, "out must have dtype"),
        ({"x": torch.ones(8)[::2]}, "contiguous"),
        ({"segment": torch.zeros(1, 128, dtype=torch.uint8)}, "two slots"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_the_kernel_checks_before_it_writes(changes, message):
    assert create_op_builder("all_reduce").kernel().name == "cpp"
    segment = torch.zeros(1, layout.row_bytes(64), dtype=torch.uint8)
    good = {"out": torch.ones(4), "x": torch.ones(4), "segment": segment, "rank": 0, "step": 1}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.opdeck_ranks.shared_sum(**{**good, "tag": 0, "timeout": 0.0, **changes})
    assert not segment.any()
