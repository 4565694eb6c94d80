"""Injected models with the gated delta rule, and when a mixer goes back to its own functions."""

import copy
import functools
import pickle

import pytest
import torch
import transformers as hf
from models import IDS, error
from support import native_only, operators
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from opdeck import inject_model, kernelize
from opdeck.inject import execution_path
from opdeck.inject.batch_invariant.gates import BatchInvariantGates
from opdeck.integrations.transformers import kernel_report

uses_native_kernels = native_only("causal_conv", "delta_rule", "norm")

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "initializer_range": 0.1,
}
MODELS = {"qwen3_5_text": {}, "qwen3_next": {"mlp_only_layers": [0, 1]}}
RULE = "gated_delta_rule_"
CHUNKED = "torch_chunk_gated_delta_rule"
MASK = torch.arange(IDS.shape[1]) >= torch.tensor([[0], [2]])


def pair(name="qwen3_5_text"):
    config = hf.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    stock = hf.AutoModelForCausalLM.from_config(config).eval()
    stock.model.layers[0].linear_attn.A_log.data -= 4  # so that the state lasts
    return stock, inject_model(copy.deepcopy(stock))


def decode(model, tokens=3):
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS * MASK, attention_mask=MASK.long(), **settings, **wanted)
    return torch.stack(output.logits, 1)


@torch.no_grad()
def is_served(model):
    model(IDS)  # a trial runs the op too
    return RULE in operators(lambda: model(IDS))


@pytest.mark.parametrize("name", MODELS)
def test_prompts_and_steps_run_on_our_ops_in_the_injected_model_alone(name):
    stock, model = pair(name)
    assert error(decode(model), decode(stock)) < 1e-5
    ran = operators(lambda: decode(model))
    assert {RULE, "gated_norm", "norm"} <= ran
    assert not ran & {"aten::rsqrt", "aten::softplus"}  # of the model's own functions
    assert not is_served(stock)


def test_a_graph_holds_the_op_until_its_function_is_patched(monkeypatch):
    stock, model = pair()
    assert error(decode(model, 10), decode(stock, 10)) < 1e-5
    assert execution_path(model) == "a graph for each step"
    own = modeling.torch_recurrent_gated_delta_rule

    def halved(*args, **kwargs):
        output, state = own(*args, **kwargs)
        return output, state / 2

    monkeypatch.setattr(modeling, "torch_recurrent_gated_delta_rule", halved)
    assert error(decode(model, 10), decode(stock, 10)) < 1e-5


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_patched_function_is_called_as_often_as_in_the_stock_model(monkeypatch, is_patched_first):
    own, calls = getattr(modeling, CHUNKED), []
    model = None if is_patched_first else pair()[1]

    @functools.wraps(own)
    def counted(*args, **kwargs):
        calls.append(1)
        return own(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(modeling, CHUNKED, counted)
        model = model or pair()[1]
        assert not is_served(model) and len(calls) == 2
    assert is_served(model)


def test_a_patched_helper_of_the_function_is_obeyed(monkeypatch):
    stock, model = pair()
    assert is_served(model)
    monkeypatch.setattr(modeling, "l2norm", lambda x, **_: x / 4)
    assert not is_served(model) and error(decode(model), decode(stock)) < 1e-5


def test_a_function_that_computes_something_else_fails_its_trial(monkeypatch):
    """Its code is all the library's, as that of a later release would be."""
    stock, model = pair()
    assert is_served(model)
    monkeypatch.setattr(torch, "rsqrt", torch.reciprocal)
    assert not is_served(model) and error(decode(model), decode(stock)) < 1e-5


def test_a_patched_forward_is_obeyed(monkeypatch):
    stock, model = pair()
    assert is_served(model)
    monkeypatch.setattr(
        modeling.Qwen3_5GatedDeltaNet, "forward", lambda _, hidden_states, **__: hidden_states
    )
    assert error(decode(model), decode(stock)) < 1e-5


def test_packed_sequences_are_left_to_the_model():
    mixer = pair()[1].model.layers[0].linear_attn
    with torch.no_grad(), pytest.raises(ValueError, match="packed sequences"):
        mixer(torch.randn(1, 4, 32), cu_seq_lens_q=torch.tensor([0, 2, 4]))


def test_training_gives_the_stock_gradients():
    gradients = []
    for model in pair():
        model.train()(IDS, labels=IDS).loss.backward()
        gradients.append(model.model.layers[0].linear_attn.A_log.grad)
    assert torch.equal(*gradients)


def test_copies_and_pickles_keep_the_ops():
    _, model = pair()
    mixer = model.model.layers[0].linear_attn
    mixer._old_forward = mixer.forward  # as Accelerate's hooks keep it
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_served(twin) and torch.equal(decode(twin), decode(model))


@pytest.mark.parametrize("is_kernelized_first", [False, True])
def test_kernelize_serves_training_and_leaves_inference_its_ops(is_kernelized_first):
    pytest.importorskip("kernels")
    stock, model = pair()
    model = (
        inject_model(kernelize(copy.deepcopy(stock))) if is_kernelized_first else kernelize(model)
    )
    assert is_served(model) and error(decode(model), decode(stock)) < 1e-5
    assert "inject_model's kernel" in kernel_report(model)
    assert "norm_forward" in operators(lambda: model.train()(IDS))


def test_a_quantized_model_gives_a_token_the_same_logits_in_a_prompt_and_in_a_step():
    model = inject_model(pair()[0], quantize="int8")
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS[:1], min_new_tokens=20, max_new_tokens=20, **wanted)
    with torch.no_grad():
        in_a_prompt = model(output.sequences[:, :-1]).logits[:, -20:]
    assert torch.equal(in_a_prompt, torch.stack(output.logits, 1))


def test_the_gates_are_torchs_within_rounding_and_do_not_depend_on_their_place():
    x = torch.cat([torch.linspace(-80, 100, 997), torch.tensor([-torch.inf, torch.inf, torch.nan])])
    for gate in (torch.Tensor.sigmoid, torch.nn.functional.softplus):
        with torch.no_grad(), BatchInvariantGates():
            whole, in_parts = gate(x), torch.cat([gate(part) for part in x.split(3)])
        torch.testing.assert_close(whole, gate(x), rtol=1e-6, atol=0, equal_nan=True)
        torch.testing.assert_close(whole, in_parts, rtol=0, atol=0, equal_nan=True)
