"""What each of peft's tuners writes to a quantized base weight is kept."""

import copy
import dataclasses
import pickle

import peft
import pytest
import torch
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from torch import nn
from transformers.pytorch_utils import Conv1D

from opdeck import dequantize_model, inject_model
from opdeck.nn import QuantizedWeight

# These cannot merge on any model, or take no linear layer. BEFT and tokens have tests of their own.
OTHERS = {"ADAPTION_PROMPT", "LILY", "LN_TUNING", "POLY", "SHADOW", "BEFT", "TRAINABLE_TOKENS"}
CONFIGS = {
    kind.value: config
    for kind, config in PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if "target_modules" in {field.name for field in dataclasses.fields(config)}
}
SETTINGS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "C3A": {"block_size": 16},
    "IA3": {"feedforward_modules": []},
    "VBLORA": {"vector_length": 16},
}


def adapted(kind="LORA", **settings):
    """Quantized last, since a few tuners take no subclass of nn.Linear."""
    config = CONFIGS[kind](target_modules=["0"], **SETTINGS.get(kind, {}), **settings)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(128, 128)), config)
    return inject_model(model, quantize="int4").eval()


def weight_of(model):
    return model.base_model.model[0].get_base_layer().weight


def trained(model, size):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return model


def change_in_float(model):
    twin = dequantize_model(copy.deepcopy(model))
    twin.merge_adapter()
    return (weight_of(twin) - weight_of(model)).detach()


def share_kept(found, change):
    return ((found * change).sum() / change.square().sum()).item()


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("kind", sorted(CONFIGS.keys() - OTHERS))
def test_a_merge_is_kept_and_undone(kind, safe):
    model = adapted(kind)
    before = weight_of(model).dequantize()
    for size in torch.logspace(-4, 0, 14):  # until the change is about a third of int8's error
        if (change := change_in_float(trained(model, size))).norm() > 0.002 * before.norm():
            break
    model.merge_adapter(safe_merge=safe)
    found = weight_of(model) - before
    assert isinstance(weight_of(model), QuantizedWeight)
    assert 0.85 < share_kept(found, change) < 1.15
    assert (found - change).norm() < 0.012 * (before + change).norm()
    if kind != "OSF":  # which cannot unmerge
        model.unmerge_adapter()
        assert weight_of(model).bits == 4 and torch.equal(weight_of(model), before)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", sorted(CONFIGS.keys() - OTHERS - {"GLORA", "PACA"}))
def test_a_dequantized_conv1d_keeps_its_adapter_right_or_is_refused(kind):
    """The layer is square, so that a transposed change raises nothing. The adapter is new."""

    def on(model):
        config = CONFIGS[kind](target_modules=["0"], **SETTINGS.get(kind, {}))
        return peft.get_peft_model(model, config).eval()

    model = on(inject_model(nn.Sequential(Conv1D(128, 128)), quantize="int8"))
    model(x := torch.randn(1, 4, 128)).sum().backward()
    try:
        dequantize_model(model)
    except ValueError as error:
        assert "would become a Conv1D" in str(error)
        assert isinstance(weight_of(model), QuantizedWeight)
        with pytest.raises((ValueError, TypeError)):  # so peft refuses it too
            on(nn.Sequential(Conv1D(128, 128)))
    else:
        expected = trained(model, 0.1)(x)
        assert (model.merge_and_unload()(x) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("is_merged", [False, True])
def test_gpt2_under_lokr_is_dequantized_only_once_it_is_unloaded(tiny, is_merged):
    config = peft.LoKrConfig(target_modules=["attn.c_proj"])
    model = trained(peft.get_peft_model(inject_model(tiny("gpt2"), quantize="int8"), config), 0.1)
    expected = model.eval()(ids := torch.arange(3, 11)[None]).logits
    if is_merged:
        model.merge_adapter()
    with pytest.raises(ValueError, match=r"h\.0\.attn\.c_proj would become a Conv1D"):
        dequantize_model(model)
    found = dequantize_model(model.merge_and_unload())(ids).logits
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_tuner_that_is_defined_later():
    change = 2e-4 * torch.randn(128, 128)

    class Adding(nn.Module, peft.tuners.tuners_utils.BaseTunerLayer):
        def merge(self):
            self.base_layer.weight.data = self.base_layer.weight + change
            self.merged_adapters.append("default")

    tuner = Adding()
    tuner.base_layer, tuner.merged_adapters = adapted().unload()[0], []
    before = tuner.base_layer.dequantize()
    tuner.merge()
    assert 0.85 < share_kept(tuner.base_layer.weight - before, change) < 1.15


@pytest.mark.skipif("BEFT" not in CONFIGS, reason="peft is too old")
def test_a_tuner_of_biases_leaves_the_codes_alone():
    model, x = trained(adapted("BEFT"), 1), torch.randn(2, 128)
    before, expected = weight_of(model).dequantize(), model(x)
    torch.testing.assert_close((merged := model.merge_and_unload())(x), expected)
    assert merged[0].bits == 4 and torch.equal(merged[0].weight, before)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "config",
    [
        peft.TrainableTokensConfig(token_indices=[3, 4]),
        peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    ],
)
def test_tied_layers_get_their_codes_back(tiny, config):
    model = trained(peft.get_peft_model(inject_model(tiny("llama"), quantize="int8"), config), 0.1)
    before = (weight := model.lm_head.weight).dequantize()
    model.merge_adapter()
    assert (weight - before).norm() > 0.1 * before.norm()
    (model := pickle.loads(pickle.dumps(model))).unmerge_adapter()
    assert torch.equal(model.lm_head.weight, before)


def test_many_merges_of_a_small_change_add_up():
    model = trained(adapted(), 1e-3)
    before, change = weight_of(model).dequantize(), change_in_float(model)
    for _ in range(50):
        model.merge_adapter()
        model.base_model.model[0].merged_adapters.clear()  # as ReLoRA restarts its adapter
    # Independent errors add up to 3.5%, and the same ones each time to about 25%.
    assert (weight_of(model) - before - 50 * change).norm() < 0.05 * before.norm()


def test_a_write_between_merge_and_unmerge_is_kept():
    model = trained(adapted(), 0.05)
    before, change = weight_of(model).dequantize(), change_in_float(model)
    model.merge_adapter()
    weight_of(model).copy_(change - before)
    model.unmerge_adapter()
    assert (weight_of(model) + before).norm() < 0.02 * before.norm()


def test_a_merged_layer_as_release_47f9230_pickled_it():
    codes = weight_of(model := trained(adapted(), 0.05)).detach()
    model.merge_adapter()
    del model.base_model.model[0]._opdeck_before_merging
    model.base_model.model[0]._opdeck_unmerged = codes
    (model := pickle.loads(pickle.dumps(model))).unmerge_adapter()
    assert weight_of(model).bits == 4 and torch.equal(weight_of(model), codes)


def test_unmerging_after_a_cast():
    before = weight_of(model := trained(adapted(), 0.05)).dequantize(torch.bfloat16)
    model.merge_adapter()
    model.bfloat16().unmerge_adapter()
    assert weight_of(model).dtype == torch.bfloat16 and torch.equal(weight_of(model), before)


def test_a_merge_that_fails_leaves_the_bias_too():
    model = trained(adapted(lora_bias=True), 0.05)
    model.base_model.model[0].lora_A["default"].weight.data[0] = torch.nan
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("initialization", [True, "pissa", "pissa_niter_4", "olora"])
def test_an_initialization_keeps_the_layers_function(initialization):
    model = inject_model(nn.Sequential(nn.Linear(128, 128)), quantize="int4")
    before, weight = model[0].dequantize(), model[0].weight
    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=initialization)
    layer = peft.get_peft_model(model, config).base_model.model[0]
    assert layer.weight is weight and weight.bits == (4 if initialization is True else 8)
    assert (weight + layer.get_delta_weight("default") - before).norm() < 0.01 * before.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_olora_on_a_llama(tiny, dtype):
    model, ids = inject_model(tiny("llama").to(dtype), quantize="int8"), torch.tensor([[3, 9, 27]])
    before, weight = model(ids).logits.float(), model.model.layers[0].self_attn.q_proj.dequantize()
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights="olora")
    after = peft.get_peft_model(model, config)(ids).logits.float()
    rest = model.model.layers[0].self_attn.q_proj.weight
    assert isinstance(rest, QuantizedWeight) and (rest - weight).norm() > 0.2 * weight.norm()
    assert (after - before).norm() < 0.03 * before.norm()
