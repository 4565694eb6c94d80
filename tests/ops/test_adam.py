"""`opdeck.ops.adam_` and its kernel. Values on many inputs are tests/ops/test_harness.py's."""

import argparse
import ctypes
import mmap
import os
import sys

import pytest
import torch
from torch.testing import assert_close

import opdeck
from opdeck.bench.suites import adam as suite
from opdeck.op_builder.selection.technologies import reference_kernel

REFERENCE = reference_kernel(opdeck.ops.AdamBuilder()).functions
OPTIONS = (None, None, None, 0.1, 0.9, 0.999, 1e-8, 0.0, True, False, True, False)


def arguments(*sizes):
    torch.manual_seed(0)
    lists = [[torch.rand(size) for size in sizes] for _ in range(4)]
    return [*lists, [torch.zeros(()) for _ in sizes]]


def test_the_builder_hands_out_the_function_and_a_native_kernel():
    op = opdeck.get_accelerator().create_op_builder("AdamBuilder").load()
    assert (op.adam_, op.kernel.name) == (opdeck.ops.adam_, "cpp")
    op.adam_([], [], [], [], [])


def test_a_scale_divides_gradients_without_writing_them():
    scaled, plain = arguments(50), arguments(50)
    scaled[1][0] *= 4
    opdeck.ops.adam_(*scaled, grad_scale=torch.tensor(4))
    opdeck.ops.adam_(*plain)
    plain[1][0] *= 4
    assert_close(scaled, plain, rtol=0, atol=0)


def test_the_function_compiles_into_one_graph():
    compiled, eager = arguments(50, 3), arguments(50, 3)
    torch.compile(opdeck.ops.adam_, fullgraph=True, backend="aot_eager")(*compiled, lr=0.1)
    opdeck.ops.adam_(*eager, lr=0.1)
    assert_close(compiled, eager, rtol=0, atol=0)


def test_the_reference_reads_no_value_on_the_host():
    """A meta tensor has no values, so reading one raises."""
    lists = [[torch.empty(4, device="meta")] for _ in range(6)] + [[torch.empty((), device="meta")]]
    scalars = [torch.empty((), device="meta") for _ in range(3)]
    REFERENCE["adam_"](*lists, *scalars, *OPTIONS[3:-1], True)
    assert all(tensors[0]._version for tensors in lists)


def test_results_do_not_depend_on_the_threads():
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(arguments(3, 0, 100003, 17, 16384, 0, 250001, 1))
            opdeck.ops.adam_(*results[-1], lr=0.1)
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_neighbours_in_memory_are_untouched():
    buffers = [torch.full((200,), 0.5) for _ in range(4)]
    opdeck.ops.adam_(*([buffer[3:40], buffer[41:42]] for buffer in buffers), arguments(1, 1)[-1])
    changed = (buffers[0] != 0.5).nonzero().flatten().tolist()
    assert changed == [*range(3, 40), 41]


@pytest.mark.parametrize("function", [torch.ops.opdeck.adam_, REFERENCE["adam_"]])
@pytest.mark.parametrize("short", range(1, 7))
def test_lists_must_be_equally_long(function, short):
    lists = [*arguments(4, 4)[:4], *arguments(4, 4)[2:]]
    lists[short].pop()
    with pytest.raises(RuntimeError, match="has 1 tensors, not 2"):
        function(*lists, *OPTIONS)


@pytest.mark.parametrize("function", [torch.ops.opdeck.packed_adam_, REFERENCE["packed_adam_"]])
@pytest.mark.parametrize(
    ("moments", "steps"),
    [
        (torch.zeros(2, 7), torch.zeros(2)),
        (torch.zeros(4, 8), torch.zeros(2)),
        (torch.zeros(()), torch.zeros(2)),
        (torch.zeros(2, 8), torch.zeros(1)),
        (torch.zeros(2, 8).half(), torch.zeros(2)),
        (torch.zeros(2, 8), torch.zeros(2).long()),
        (torch.zeros(1).expand(2, 8), torch.zeros(2)),
    ],
)
def test_packed_state_must_fit(function, moments, steps):
    params, grads, *_ = arguments(4, 4)
    with pytest.raises(RuntimeError, match="opdeck: "):
        function(params, grads, moments, steps, *OPTIONS)
    assert_close(params, arguments(4, 4)[0], rtol=0, atol=0)


def _mostly_one_block(block, count):
    """`count` bf16 zeros whose first 2^31 are one small block of memory, mapped again and again."""
    memory = mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE)
    tensor, size = torch.frombuffer(memory, dtype=torch.bfloat16), os.fstat(block).st_size
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | 0x10  # MAP_FIXED, inside the range just made
    map_at = ctypes.CDLL(None).mmap
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    for at in range(tensor.data_ptr(), tensor.data_ptr() + 2**32, size):
        assert map_at(at, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, block, 0) == at
    return tensor


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
def test_values_past_two_to_the_31():
    block = os.memfd_create("block")
    os.ftruncate(block, 4 << 20)
    param, grad, moments = (_mostly_one_block(block, 2**31 + 1001) for _ in range(3))
    os.close(block)
    grad[2**31 :] = 1
    # Two moments can be one tensor here: with betas of zero, both become 1.
    lists = [param], [grad], [moments], [moments], [torch.zeros(())]
    opdeck.ops.adam_(*lists, lr=0.5, betas=(0.0, 0.0))
    assert param[2**31 :].eq(-0.5).all()
    assert not param[: 2**21].any()


def test_the_benchmark_runs():
    results = list(suite.run(argparse.Namespace(quick=True, seconds=0.01)))
    kinds = [type(result).__name__ for result in results]
    assert kinds == ["Case", "Goal", "Goal", "Case", "Case", "Goal"]
    assert results[0].figures["kernel"].startswith("cpp")
    assert results[2].measured == results[0].speedup > 0
