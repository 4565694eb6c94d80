"""What the samples do not show of the gated delta rule: its bits, its gradient and its replay."""

import pytest
import torch
from support import native_only

import opdeck
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops import gated_delta_rule
from opdeck.ops.delta_rule.samples import Sizes, sample

uses_native_kernels = native_only("delta_rule", "replay")


def arguments(sizes, dtype=torch.float32, normalize=True):
    *tokens, _, _, state = sample(torch.Generator().manual_seed(0), sizes, dtype, normalize).args
    return tokens, state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_token_gets_the_same_bits_in_a_prompt_and_alone(dtype):
    tokens, state = arguments(Sizes(2, 70, 1, 3, 24, 50), dtype)
    own = state[1:].clone()
    outputs = gated_delta_rule(*tokens, state=state, normalize=True)
    for run in (slice(0, 1), slice(1, 4), slice(4, 69), slice(69, 70)):
        output = gated_delta_rule(*(x[1:, run] for x in tokens), state=own, normalize=True)
        assert torch.equal(output, outputs[1:, run])
    assert torch.equal(own, state[1:])


def test_padding_leaves_the_state_as_it_is():
    (query, key, value, log_decay, beta), state = arguments(Sizes(1, 3, 1, 2, 8, 8))
    before = state.clone()
    gated_delta_rule(query, key, value, log_decay * 0, beta * 0, state=state)
    assert torch.equal(state, before)


def test_the_defaults_are_a_state_of_zeros_and_attentions_scale():
    tokens, state = arguments(Sizes(1, 2, 1, 2, 16, 8))
    expected = gated_delta_rule(*tokens, state=torch.zeros_like(state), scale=0.25)
    assert torch.equal(gated_delta_rule(*tokens), expected)


def test_gradients_reach_every_tensor_and_pass_through_the_state():
    def rule(*tensors):
        state = tensors[-1].clone()
        return gated_delta_rule(*tensors[:-1], state=state), state

    tokens, state = arguments(Sizes(1, 2, 1, 2, 3, 2), normalize=False)
    leaves = [tensor.double().requires_grad_() for tensor in (*tokens, state)]
    assert torch.autograd.gradcheck(rule, leaves, fast_mode=True)


def test_an_expanded_state_is_not_written():
    tokens, state = arguments(Sizes(2, 1, 1, 1, 4, 4))
    before = state.clone()
    with pytest.raises(ArgumentError, match="state is expanded"):
        gated_delta_rule(*tokens, state=state[:1].expand_as(state))
    assert torch.equal(state, before)


@pytest.mark.parametrize("is_dense", [True, False])
def test_each_replay_advances_the_state(is_dense):
    tokens, expected_state = arguments(Sizes(1, 1, 2, 4, 32, 40))
    state = expected_state.clone() if is_dense else expected_state.mT.contiguous().mT
    cpu = opdeck.get_accelerator()
    gated_delta_rule(*tokens)  # a kernel is not loaded in a capture
    with torch.no_grad(), cpu.capture_to_graph(graph := cpu.create_graph()):
        output = gated_delta_rule(*tokens, state=state, normalize=True)
    for _ in range(2):
        tokens[2].normal_()
        cpu.replay_graph(graph)
        expected = gated_delta_rule(*tokens, state=expected_state, normalize=True)
        assert torch.equal(output, expected) and torch.equal(state, expected_state)
