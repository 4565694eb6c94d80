"""A CPU graph replays natively, to the bits of eager torch."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from replays import assert_bits, captured, program_of
from support import allocated_bytes, native_only

from opdeck import ops

uses_native_kernels = native_only("activation", "linear", "norm", "replay")


LINKS = [
    lambda x, y: x + y,
    lambda x, y: x.sub_(y[:1]),
    lambda x, y: x * 0.3,
    lambda x, y: 1 - x / y,
    lambda x, y: x.t(),
    lambda x, y: -x.relu(),
    lambda x, y: x**2 - y**3,
    lambda x, y: torch.add(x, y, alpha=2),
    lambda x, y: torch.cat([x[:, 5:], y[:, :5]], 1),
    lambda x, y: torch.stack([x, y], 1).sum(1),
    lambda x, y: x.half().to(y.dtype),
    lambda x, y: x.tanh() @ y,
    lambda x, y: F.linear(x, y, y[0]).softmax(-1),
    lambda x, y: x.where(x > 0, y),
    lambda x, y: x.index_copy_(0, torch.tensor([3]), y[:1]),
    lambda x, y: x + torch.arange(len(x)),
    lambda x, y: torch.zeros_like(x).add_(y),
    lambda x, y: ops.rms_norm(x, y[0]),
    lambda x, y: ops.add_layer_norm(x, y)[1],
    lambda x, y: ops.gelu(x),
    lambda x, y: ops.fake_quantize(x, 4, 8),
]


@given(
    st.lists(st.sampled_from(LINKS), min_size=1, max_size=12),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([9, 200]),
)
def test_any_chain(links, dtype, size):
    x, y = (torch.randn(size, size).to(dtype) for _ in range(2))

    def work():
        values = [x.clone()]
        for link in links:
            values.append(link(values[-1], y))
        return values[len(values) // 2], values[-1]

    replay, results, _ = captured(work)
    for _ in range(2):
        x.normal_(), y.normal_()
        replay()
        assert_bits(results, work())


def chain(x, weight, count):
    for _ in range(count):
        x = ops.quantized_linear(ops.rms_norm(x).view(2, -1, 64), weight).flatten(0, 1) * 0.5 + x
    return x


def python_calls(function):
    calls = []
    sys.setprofile(lambda *event: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_replay_takes_no_python_and_no_memory_for_each_step():
    x, weight = torch.randn(8, 64), ops.pack_weight(torch.randn(64, 64))
    (short, *_), (long, _, graph) = (captured(lambda n=n: chain(x, weight, n)) for n in (1, 100))
    program = program_of(graph)
    assert program.ways == ["kernel"] * 301  # each later norm takes its sum, and a view no step
    gc.collect()
    assert python_calls(long) == python_calls(short)
    assert allocated_bytes(long) == 0
    assert len({t.untyped_storage().data_ptr() for s in program.steps for t in s.outputs}) <= 6


def test_dtypes_optionals_lists_and_texts_reach_torch_without_python():
    x = torch.randn(6, 6)

    def work():
        return x.sum([0], dtype=torch.float64), torch.div(x, x.t(), rounding_mode="floor")

    replay, results, graph = captured(work)
    assert program_of(graph).ways == ["dispatcher"] * 2
    x.normal_()
    replay()
    assert_bits(results, work())


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_another_thread_count_than_the_captures(threads):
    x, weight = torch.randn(400, 64), ops.pack_weight(torch.randn(64, 64))
    (replay, result, _), before = captured(lambda: chain(x, weight, 20)), torch.get_num_threads()
    expected = chain(x.normal_(), weight, 20)
    torch.set_num_threads(threads)
    try:
        replay()
    finally:
        torch.set_num_threads(before)
    assert_bits(result, expected)


def test_threads_that_replay_one_graph_take_turns():
    total = torch.zeros(50_000)
    replay, _, _ = captured(lambda: total.copy_(total + 1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: replay(), range(200)))
    assert total.unique().tolist() == [201]


def test_a_step_that_fails_raises_its_own_error():
    table, index = torch.zeros(4, 2), torch.tensor([1])
    replay, _, _ = captured(lambda: table.index_copy_(0, index, F.embedding(index, table) + 1))
    index.fill_(4)
    with pytest.raises(IndexError, match="out of range"):
        replay()
    index.fill_(1)
    replay()
    assert table[:, 0].tolist() == [0, 2, 0, 0]


def test_memory_that_moves_is_followed_and_memory_that_is_lost_refused():
    x = torch.ones(100)
    replay, result, _ = captured(lambda: x * 2)
    x.share_memory_().fill_(3)
    replay()
    assert result.unique().tolist() == [6]
    y = torch.ones(100)
    replay, _, _ = captured(lambda: y * 2)
    y.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="lost its memory"):
        replay()
