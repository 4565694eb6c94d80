"""What the samples do not show of the gated delta rule: its bits, its gradient and its replay."""

import pytest
import torch
from support import native_only

import opdeck
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops import gated_delta_rule, gated_delta_rule_
from opdeck.ops.delta_rule.samples import Sizes, both_operators

uses_native_kernels = native_only("delta_rule", "replay")


def arguments(sizes, dtype=torch.float32):
    *tokens, state = next(both_operators(torch.Generator().manual_seed(0), sizes, dtype)).args[:6]
    return tokens, state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_token_gets_the_same_bits_in_a_prompt_and_alone(dtype):
    tokens, state = arguments(Sizes(2, 70, 1, 3, 24, 50), dtype)
    outputs, final = gated_delta_rule(*tokens, state, normalize=True)
    own = state[1:].clone()
    for run in (slice(0, 1), slice(1, 4), slice(4, 69), slice(69, 70)):
        output = gated_delta_rule_(*(x[1:, run] for x in tokens), own, normalize=True)
        assert torch.equal(output, outputs[1:, run])
    assert torch.equal(own, final[1:])


def test_padding_leaves_the_state_as_it_is():
    (query, key, value, log_decay, beta), state = arguments(Sizes(1, 3, 1, 2, 8, 8))
    _, final = gated_delta_rule(query, key, value, log_decay * 0, beta * 0, state)
    assert torch.equal(final, state)


def test_no_tokens_and_no_state_give_zeros():
    tokens, state = arguments(Sizes(1, 0, 1, 2, 8, 8))
    assert torch.equal(gated_delta_rule(*tokens)[1], torch.zeros_like(state))


def test_only_the_form_that_writes_nothing_has_a_gradient():
    tokens, state = arguments(Sizes(1, 2, 1, 2, 3, 2))
    leaves = [tensor.double().requires_grad_() for tensor in (*tokens, state)]
    assert torch.autograd.gradcheck(gated_delta_rule, leaves, fast_mode=True)
    with pytest.raises(ArgumentError, match="has no gradient"):
        gated_delta_rule_(*leaves)


def test_an_expanded_state_is_not_written():
    tokens, state = arguments(Sizes(2, 1, 1, 1, 4, 4))
    before = state.clone()
    with pytest.raises(ArgumentError, match="state is expanded"):
        gated_delta_rule_(*tokens, state[:1].expand_as(state))
    assert torch.equal(state, before)


@pytest.mark.parametrize("is_dense", [True, False])
def test_each_replay_advances_the_state(is_dense):
    tokens, expected_state = arguments(Sizes(1, 1, 2, 4, 32, 40))
    state = expected_state.clone() if is_dense else expected_state.mT.contiguous().mT
    cpu = opdeck.get_accelerator()
    gated_delta_rule(*tokens)  # a kernel is not loaded in a capture
    with torch.no_grad(), cpu.capture_to_graph(graph := cpu.create_graph()):
        output = gated_delta_rule_(*tokens, state, normalize=True)
    for _ in range(2):
        tokens[2].normal_()
        cpu.replay_graph(graph)
        expected = gated_delta_rule_(*tokens, expected_state, normalize=True)
        assert torch.equal(output, expected) and torch.equal(state, expected_state)
