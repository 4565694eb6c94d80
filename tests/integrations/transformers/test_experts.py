"""Mixtures and tables that are unlike Mixtral's and Llama's."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from models import IDS, error, first_output
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import native_only, operators
from torch import nn

from opdeck import dequantize_model, inject_model, load_model
from opdeck.inject.batch_invariant.products import BatchInvariantMode
from opdeck.inject.quantize import planning
from opdeck.integrations.transformers import QuantizedExperts
from opdeck.nn import QuantizedWeight

uses_native_kernels = native_only("linear")
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def build(name, **settings):
    if name not in hf.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    config = hf.AutoConfig.for_model(name, **SIZES | settings)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def llama4(choices=1):
    settings = {"num_local_experts": 4, "num_experts_per_tok": choices, "initializer_range": 0.1}
    return build("llama4_text", intermediate_size=96, intermediate_size_mlp=64, **settings)


def gemma4():
    per_layer = {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 32}
    mixture = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    return build("gemma4_text", global_head_dim=16, enable_moe_block=True, **per_layer, **mixture)


def rows_multiplied(function):
    """By each grouped product of a call."""
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        function()
    products = ("opdeck::expert_linear", "opdeck::compact_experts")
    events = (event for event in profile.events() if event.name in products)
    return [torch.Size(event.input_shapes[2]).numel() for event in events]


@pytest.mark.parametrize("choices", [1, 2])
def test_llama_4_multiplies_only_by_the_chosen_experts(choices):
    stock, x = llama4(choices), torch.randn(2, 5, 64)
    ours = inject_model(copy.deepcopy(stock), quantize="int8").model.layers[0].feed_forward
    assert type(ours.experts) is QuantizedExperts
    assert rows_multiplied(lambda: ours(x)) == [10 * choices] * 2
    with torch.no_grad():
        actual = ours(x)
        with BatchInvariantMode():  # for the router's very bits
            expected = stock.model.layers[0].feed_forward(x)
    assert error(actual[0], expected[0]) < 0.03 and actual[1].equal(expected[1])
    torch.testing.assert_close(actual, ours(x))  # with gradients on, its own code runs


@pytest.mark.parametrize("change", ["hook", "router", "mixture"])
def test_llama_4_runs_its_own_code_once_that_could_differ(change, monkeypatch):
    model, x = inject_model(llama4(), quantize="int8"), torch.randn(1, 3, 64)
    mixture = model.model.layers[0].feed_forward
    assert rows_multiplied(lambda: mixture(x)) == [3, 3]
    if change == "hook":
        mixture.router.register_forward_hook(lambda _, __, out: (out[0] + 1, out[1]))
    else:
        kind = type(mixture.router) if change == "router" else mixture.stock_class
        monkeypatch.setattr(kind, "forward", lambda *args, own=kind.forward: own(*args))
    assert rows_multiplied(lambda: mixture(x)) == [12, 12]


def test_llama_4_is_loaded_saved_pickled_and_dequantized(tmp_path):
    stock, x = llama4(), torch.randn(1, 3, 64)
    stock.save_pretrained(tmp_path / "float")
    model = inject_model(copy.deepcopy(stock), quantize="int4")
    model.save_pretrained(tmp_path / "int4")
    twins = [load_model(tmp_path / "float", quantize="int4"), load_model(tmp_path / "int4")]
    for twin in (*twins, pickle.loads(pickle.dumps(model))):
        mixture = twin.model.layers[0].feed_forward
        assert rows_multiplied(lambda: mixture(x)) == [3, 3]  # noqa: B023
        assert first_output(twin).equal(first_output(model))
    restored, original = (m.model.layers[0].feed_forward for m in (dequantize_model(model), stock))
    assert type(restored.experts) is type(original.experts)
    assert error(restored.experts.gate_up_proj, original.experts.gate_up_proj) < 0.12


def test_what_was_stored_with_llama_4s_experts_in_float_loads(tmp_path):
    stored = inject_model(llama4(), quantize="int8", exclude="experts")
    model = inject_model(llama4(), quantize="int8")
    model.load_state_dict(stored.state_dict())
    stored.save_pretrained(tmp_path)
    assert all(first_output(m).equal(first_output(stored)) for m in (model, load_model(tmp_path)))


def test_an_adapter_for_llama_4s_float_experts_fits_the_quantized_ones():
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    config, stock = LoraConfig(init_lora_weights=False, **targets), llama4()
    ours = get_peft_model(inject_model(copy.deepcopy(stock), quantize="int8"), config)
    theirs, x = get_peft_model(stock, config), torch.randn(12, 64)
    adapter = {name: t for name, t in theirs.state_dict().items() if "lora_" in name}
    ours.load_state_dict(adapter, strict=False)
    actual, expected = (m.model.model.layers[0].feed_forward.experts(x) for m in (ours, theirs))
    assert error(actual, expected) < 0.03


def test_experts_that_compute_something_else_stay_in_float(monkeypatch):
    model = llama4()
    kind = type(model.model.layers[0].feed_forward.experts)
    monkeypatch.setattr(kind, "forward", nn.Identity.forward)  # a library's code, and no product
    with pytest.warns(UserWarning, match="in Llama4TextExperts"):
        inject_model(model, quantize="int8")


def test_experts_with_a_norm_after_each():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = build("ergo", num_hidden_layers=4, **sizes)
    stock = next(m for m in model.modules() if hasattr(m, "has_gate"))
    nn.init.normal_(stock.post_expert_norm.weight)
    ours = inject_model(nn.Sequential(copy.deepcopy(stock)), quantize="int8")[0]
    x, (shares, choices) = torch.randn(9, 64), torch.rand(9, 4).topk(2)
    assert type(ours) is QuantizedExperts
    assert error(ours(x, choices, shares), stock(x, choices, shares)) < 0.03
    mixture = inject_model(model, quantize="int4").model.layers[-1].mlp
    assert mixture.gate.linear.weight.bits == 8  # a router of a subclass of nn.Linear


def test_jetmoes_stacks_keep_their_class(tmp_path):
    stock = build("jetmoe", num_local_experts=4, kv_channels=16, initializer_range=0.1)
    model, x = inject_model(copy.deepcopy(stock), quantize="int8"), torch.randn(5, 64)
    ours, theirs = (m.model.layers[0].mlp.input_linear for m in (model, stock))
    assert type(ours) is type(theirs) and ours.weight.bits == 8
    assert "quantized_linear" in operators(lambda: ours(x, [2, 0, 0, 3]))
    assert error(ours(x, [2, 0, 0, 3]), theirs(x, [2, 0, 0, 3])) < 0.02
    model.save_pretrained(tmp_path)
    assert first_output(load_model(tmp_path)).equal(first_output(model))


def test_gemma_4s_per_layer_embeddings_are_quantized_and_its_router_is_int8(tmp_path):
    model = inject_model(gemma4(), quantize="int4")
    layer = model.model.layers[0]
    assert (model.model.embed_tokens_per_layer.weight.bits, layer.router.proj.weight.bits) == (6, 8)
    assert layer.experts.down_proj.bits == layer.experts.gate_up_proj.bits < 8
    assert isinstance(layer.per_layer_input_gate.weight, QuantizedWeight)
    model.save_pretrained(tmp_path)
    assert first_output(load_model(tmp_path)).equal(first_output(model))
    model.resize_token_embeddings(120, mean_resizing=False)
    assert model(IDS + 20).logits.shape[-1] == len(model.model.embed_tokens_per_layer.weight) == 120


def test_a_table_that_was_added_to_a_model_can_still_be_trained():
    model = build("llama")
    model.model.users = nn.Embedding(2**16, 1)
    with pytest.warns(UserWarning, match="in Embedding"):
        inject_model(model, quantize="int8")
    assert model.model.users.weight.requires_grad


def test_a_file_with_routers_at_int4_loads_as_it_was_stored(tmp_path, monkeypatch):
    stock = build("jetmoe", num_local_experts=4, kv_channels=16)
    with monkeypatch.context() as as_the_release:
        as_the_release.setattr(planning, "linear_routers", lambda _: set())
        as_the_release.setattr(planning, "saves_itself", lambda _: False)
        stored = inject_model(copy.deepcopy(stock), quantize="int4")
    stored.save_pretrained(tmp_path)
    for tensors in (stored.state_dict(), load_file(tmp_path / "model.safetensors")):
        model = inject_model(copy.deepcopy(stock), quantize="int4")
        router = model.model.layers[0].mlp.router.layer
        assert router.weight.bits == 8
        model.load_state_dict(tensors)
        assert router.weight.bits == 4 and first_output(model).equal(first_output(stored))


def test_mambas_time_steps_are_multiplied_on_the_codes():
    weight, x = QuantizedWeight.from_float(torch.randn(48, 8)), torch.randn(2, 8, 5)
    assert "quantized_linear" in operators(lambda: weight @ x)
    assert (weight @ x).is_contiguous() and error(weight @ x, weight.dequantize() @ x) < 1e-4
    assert (weight @ x[0]).equal(weight.dequantize() @ x[0])
