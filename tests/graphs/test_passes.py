"""The passes find their patterns, and change no bit whatever is around them."""

from unittest import mock

import numpy as np
import pytest
import torch
from compact_weights import KINDS, compact_weight
from hypothesis import given, settings
from hypothesis import strategies as st
from replays import assert_bits, captured, steps_of
from support import native_only

from opdeck import ops
from opdeck.ops.all_reduce.by_name import register_ranks
from opdeck.ops.all_reduce.operators import all_reduce

uses_native_kernels = native_only("activation", "linear", "norm", "replay", "rotary")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDTH = 32


@pytest.fixture(scope="module")
def weights():
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(rows, WIDTH, generator=generator) / 6 for rows in (32, 32, 40, 64)]
    return [ops.pack_weight(matrix) for matrix in matrices]


def replayed_steps(work, *inputs):
    """It also checks that replays on new inputs give the bits of `work`, and write what it does."""
    replay, results, graph = captured(work)
    for _ in range(2):
        before = [tensor.normal_().clone() for tensor in inputs]
        replay()
        actual = [tensor.clone() for tensor in (*results, *inputs)]
        for tensor, values in zip(inputs, before, strict=True):
            tensor.copy_(values)
        assert_bits(actual, [*work(), *inputs])
    return steps_of(graph)


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def by_pairs(first, second, cos, sin):
    cos, sin = cos[..., : first.shape[-1]], sin[..., : first.shape[-1]]
    return [first * cos - second * sin, second * cos + first * sin]


def partly(x, cos, sin):
    turning, cos, sin = x[..., :6], cos[..., :6], sin[..., :6]
    return torch.cat([turning * cos + halves(turning) * sin, x[..., 6:]], -1)


ROTATIONS = {
    "halves": lambda x, cos, sin: x * cos + halves(x) * sin,
    "neighbours": lambda x, cos, sin: sin * neighbours(x) + cos * x,
    "by pairs": lambda x, *tables: torch.cat(by_pairs(*x.chunk(2, -1), *tables), -1),
    "regrouped": lambda x, *tables: torch.cat(by_pairs(x[..., ::2], x[..., 1::2], *tables), -1),
    "stacked": lambda x, *tables: torch.stack(by_pairs(x[..., ::2], x[..., 1::2], *tables), -1),
    "partly": partly,
    "after a norm": lambda x, cos, sin: partly(ops.rms_norm(x), cos, sin),
}

# Each makes a [batch, tokens, WIDTH] from two earlier ones, and may write into or alias either.
LINKS = [
    lambda x, y, w: x + y,
    lambda x, y, w: x * 0.5,
    lambda x, y, w: x.tanh(),
    lambda x, y, w: x.clone(),
    lambda x, y, w: x.view(-1).view_as(y) if x.is_contiguous() else x,
    lambda x, y, w: x.mul_(-0.75),
    lambda x, y, w: (x[:, :1, 3:9].zero_(), x)[1],
    lambda x, y, w: x.copy_(x.clone().add_(y)),
    lambda x, y, w: x.copy_(y + 1),
    lambda x, y, w: w[0].linear(x),
    lambda x, y, w: w[1].linear(x),
    lambda x, y, w: w[2].linear(x)[..., 5:37],
    lambda x, y, w: w[3].linear(x)[..., ::2],
    lambda x, y, w: w[1].linear(x, y[0, 0]),
    lambda x, y, w: w[0].linear(x) - w[1].linear(x).flatten().flip(0).view_as(x),
    lambda x, y, w: ops.rms_norm(x, y[0, 0]),
    lambda x, y, w: ops.layer_norm(x + y),
    lambda x, y, w: ops.bias_activation(x, None, "silu"),
    lambda x, y, w: x * y,
    lambda x, y, w: halves(x),
    lambda x, y, w: x * y[0] + halves(x) * y[:, :1],
]
INDEX = st.integers(0, 3)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(LINKS), INDEX, INDEX), min_size=2, max_size=14),
    st.sampled_from(DTYPES),
    st.sampled_from([(1, 1), (2, 3)]),
    st.sets(st.integers(0, 15), max_size=3),
)
def test_any_chain_with_aliases_and_writes(weights, links, dtype, rows, held):
    inputs = [torch.randn(*rows, WIDTH).to(dtype) for _ in range(2)]

    def work():
        values = list(inputs)
        for link, first, second in links:
            x, y = (values[-1 - back % len(values)] for back in (first, second))
            values.append(link(x, y, weights))
        return [values[-1], *(values[at % len(values)] for at in held)]

    replayed_steps(work, *inputs)


@pytest.mark.parametrize("rows", [(1, 1), (2, 3)])
def test_projections_that_share_an_input(weights, rows):
    x = torch.randn(*rows, WIDTH)

    def work():
        query = weights[0].linear(x).unflatten(2, (4, 8)).transpose(1, 2) * 2
        return query, -weights[2].linear(x), ops.rms_norm(weights[3].linear(x))

    steps = replayed_steps(work, x)
    assert (steps["quantized_linears"], steps["quantized_linear"]) == (1, 0)


@pytest.mark.parametrize("rows", [(1, 1), (2, 3), (1, 30)])
def test_compact_projections_join_whatever_their_schemes(rows):
    """Those with a bias make one call, and those with none another."""
    weights = [compact_weight(kind, seed) for seed, kind in enumerate(KINDS)]
    biases = [torch.randn(37) if number % 2 else None for number in range(len(KINDS))]
    x = torch.randn(*rows, 320)

    def work():
        return [-weight.linear(x, bias) for weight, bias in zip(weights, biases, strict=True)]

    steps = replayed_steps(work, x)
    assert (steps["compact_linears"], steps["compact_linear"]) == (2, 0)


def test_a_write_to_the_input_parts_its_projections(weights):
    x = torch.randn(2, WIDTH)

    def work():
        first = -weights[0].linear(x)
        x[1:].neg_()
        return first, -weights[1].linear(x), -weights[2].linear(x)

    steps = replayed_steps(work, x)
    assert (steps["quantized_linears"], steps["quantized_linear"]) == (1, 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_residual_and_its_norm(dtype):
    x, y, weight = (torch.randn(*shape).to(dtype) for shape in [(2, 3, 40), (2, 3, 40), (40,)])

    def work():
        total = x + y
        return ops.rms_norm(total, weight + 1) * total, ops.layer_norm((x + x).view(6, 40))

    steps = replayed_steps(work, x, y, weight)
    assert (steps["add_norm"], steps["norm"]) == (2, 0)


@pytest.mark.parametrize("form", ROTATIONS)
@pytest.mark.parametrize(("dtype", "rows"), [*zip(DTYPES, [(1, 1), (2, 3), (1, 5)], strict=True)])
def test_rotations(weights, form, dtype, rows):
    x, cos, sin = (torch.randn(*rows, width).to(dtype) for width in (WIDTH, 16, 16))

    def work():
        heads = (w.linear(x).unflatten(2, (-1, 16)).transpose(1, 2) for w in weights[::3])
        return [ROTATIONS[form](each, cos[:, None], sin[:, None]) for each in heads]

    steps = replayed_steps(work, x, cos, sin)
    assert (steps["quantized_linears"], steps["rotate_pairs"], steps["elementwise_"]) == (1, 2, 0)


@pytest.mark.parametrize(
    "almost",
    [
        lambda x, y, cos, sin: x * cos + halves(y) * sin,
        lambda x, y, cos, sin: x * cos - halves(x) * sin,
        lambda x, y, cos, sin: x * cos + (turned := halves(x)) * turned,
        lambda x, y, cos, sin: x * cos[..., :1] + halves(x) * sin,
        lambda x, y, cos, sin: x.mT * cos + halves(x) * sin,
        lambda x, y, cos, sin: x * cos + halves(x).mT * sin,
        lambda x, y, cos, sin: x * cos + halves(x) * sin.float(),
        lambda x, y, cos, sin: x * cos + halves(x.neg_()) * sin,
        lambda x, y, cos, sin: torch.cat(by_pairs(*x.chunk(2, -1), cos, sin), 0),
        lambda x, y, cos, sin: torch.cat(by_pairs(x[:, :4], y[:, 4:], cos, sin), -1),
    ],
)
def test_what_only_looks_like_a_rotation(almost):
    inputs = torch.randn(4, 8, 8).bfloat16().unbind()
    assert not replayed_steps(lambda: [almost(*inputs)], *inputs)["rotate_pairs"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_gates_from_two_projections_and_from_one(weights, dtype, name):
    x = torch.randn(2, 3, WIDTH).to(dtype)

    def work():
        gate, value = weights[2].linear(-x).chunk(2, -1)
        first = ops.bias_activation(weights[0].linear(x), None, name) * weights[1].linear(x)
        return first, value * ops.bias_activation(gate, None, name)

    steps = replayed_steps(work, x)
    assert (steps["gated_activation"], steps["bias_activation"]) == (2, 0)


def test_dead_and_repeated_steps():
    x = torch.randn(5)

    def work():
        x.exp().sin_()
        early = x.cos() + x.cos() * torch.tensor(2.0).tan()
        x.neg_()
        return early + x.cos(), x * 0.0 + 1 / (x * -0.0)

    steps = replayed_steps(work, x)
    assert [steps[name] for name in ("exp", "sin_", "tan", "cos")] == [0, 0, 0, 2]


def test_a_collective_stays_though_nothing_reads_its_result():
    ranks, x = mock.Mock(sum=mock.Mock(side_effect=torch.clone)), torch.randn(5)
    name = register_ranks(ranks)
    replay, *_ = captured(lambda: all_reduce(x * 2, name).shape)
    ranks.sum.reset_mock()
    replay()
    assert_bits(ranks.sum.call_args.args, [x * 2])


def test_two_storages_on_one_memory():
    array = np.ones(8, dtype=np.float32)
    x, twin = torch.from_numpy(array), torch.from_numpy(array)
    assert replayed_steps(lambda: [x.cos() + twin.neg_() + x.cos()], x)["cos"] == 2


@pytest.mark.parametrize(("reads_state", "copies"), [(False, 0), (True, 2)])
def test_a_state_is_updated_where_it_is(reads_state, copies):
    states, x = torch.randn(2, 16), torch.randn(16)

    def work():
        state = states[1].clone()
        y = state.tanh_().atan2(states[1] if reads_state else x)
        states[1].copy_(state)
        return [y]

    assert replayed_steps(work, states, x)["elementwise_"] == copies
