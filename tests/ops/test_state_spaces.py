"""The causal convolution and the selective scan, as a model calls them from token to token."""

import pytest
import torch
from support import native_only

from opdeck.accelerator.selection import accelerator_for
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops import causal_conv, selective_scan

uses_native_kernels = native_only("causal_conv", "selective_scan")
CHANNELS, SIZE, TOKENS = 84, 19, 71


def convolution():
    """A function of the state and some tokens' inputs, a first state, and those inputs."""
    weight, bias = torch.randn(CHANNELS, 4), torch.randn(CHANNELS)

    def layer(state, x):
        return causal_conv(x, weight, bias, state=state, silu=True)

    return layer, torch.randn(2, CHANNELS, 4), [torch.randn(2, TOKENS, CHANNELS)]


def scan(A):
    heads, D = len(A), torch.randn(len(A))

    def layer(state, x, dt, B, C):
        return selective_scan(x, dt, A, B, C, D, state=state, gate=x.flip(2), dt_softplus=True)

    shapes = ((CHANNELS,), (heads,), (2, SIZE), (2, SIZE))
    return layer, torch.randn(2, CHANNELS, SIZE), [torch.randn(2, TOKENS, *s) for s in shapes]


LAYERS = {
    "convolution": convolution,
    "Mamba-2": lambda: scan(-torch.rand(4)),
    "Mamba": lambda: scan(-torch.rand(CHANNELS, SIZE)),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@each_layer
def test_a_token_has_the_same_bits_however_the_text_is_divided(make):
    layer, state, inputs = make()
    whole = layer(last := state.clone(), *inputs)
    alone = layer(state[1:].clone(), *(each[1:] for each in inputs))
    pieces = zip(*(each.split([1, 2, 0, 1, 5, 62], 1) for each in inputs), strict=True)
    assert torch.cat([layer(state, *piece) for piece in pieces], 1).equal(whole)
    assert state.equal(last) and alone.equal(whole[1:])


@each_layer
def test_a_graph_moves_the_state_on_at_each_replay(make):
    layer, state, inputs = make()
    expected = layer(last := state.clone(), *(each[:, :3] for each in inputs))
    accelerator, given = accelerator_for("cpu"), [each[:, :1].clone() for each in inputs]
    with accelerator.capture_to_graph(graph := accelerator.create_graph()):
        y = layer(state, *given)
    for token in range(3):
        for place, each in zip(given, inputs, strict=True):
            place.copy_(each[:, token, None])
        accelerator.replay_graph(graph)
        assert y.equal(expected[:, token, None])
    assert state.equal(last)


@each_layer
def test_a_gradient_reaches_earlier_calls_through_the_state(make):
    layer, state, inputs = make()
    inputs = [each[:, :4].requires_grad_() for each in inputs]
    expected = torch.autograd.grad(layer(state.clone(), *inputs)[:, 2:].sum(), inputs)
    layer(state, *(each[:, :2] for each in inputs))
    actual = torch.autograd.grad(layer(state, *(each[:, 2:] for each in inputs)).sum(), inputs)
    torch.testing.assert_close(actual, expected)
    assert actual[0][:, :2].any()


@each_layer
def test_autograd_notices_the_write(make):
    layer, state, inputs = make()
    loss = (state * torch.ones((), requires_grad=True)).sum()
    layer(state, *inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_layer
def test_an_expanded_state_is_refused(make):
    layer, state, inputs = make()
    with pytest.raises(ArgumentError, match="state is expanded"):
        layer(state[:1].expand_as(state), *inputs)


@pytest.mark.parametrize("name", ["convolution", "Mamba-2"])
def test_compiled_code_writes_the_state(name):
    layer, state, inputs = LAYERS[name]()
    expected = layer(last := state.clone(), *inputs)
    assert torch.compile(layer, backend="aot_eager", fullgraph=True)(state, *inputs).equal(expected)
    assert state.equal(last)


def test_no_state_stands_for_zeros():
    x, weight, B = torch.randn(2, 5, 8), torch.randn(8, 3), torch.randn(2, 5, 1, 3)
    assert causal_conv(x, weight).equal(causal_conv(x, weight, state=torch.zeros(2, 8, 2)))
    args = (x, x.abs(), -weight.abs(), B, B)
    assert selective_scan(*args).equal(selective_scan(*args, state=torch.zeros(2, 8, 3)))


def test_limits_beyond_fp32_are_no_limits_with_a_gradient_too():
    x, B = torch.randn(1, 3, 4), torch.randn(1, 3, 1, 4)
    rest = (torch.rand(1, 3, 2), -torch.rand(2), B, B)
    expected = selective_scan(x, *rest)
    for needs_grad in (False, True):
        actual = selective_scan(x.requires_grad_(needs_grad), *rest, dt_limit=(-1e300, 1e300))
        torch.testing.assert_close(actual, expected)
