import copy

import peft
import pytest
import torch
import transformers
from models import IDS, error, first_output
from support import native_only, operators
from torch import nn
from training import trainer_for

from opdeck import QuantizationConfig, dequantize_model, inject_model, load_model
from opdeck.nn import QuantizedWeight

uses_native_kernels = native_only("linear")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float", "ignore:fan_in_fan_out")
each_order = pytest.mark.parametrize("order", ["quantized first", "adapted first"])


def adapted(model, mode, order="quantized first", **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 16, "task_type": "CAUSAL_LM", **settings})
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    if order == "adapted first":
        return inject_model(peft.get_peft_model(model, config), quantize=mode)
    return peft.get_peft_model(inject_model(model, quantize=mode), config)


def with_values(model, size=0.02):
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            nn.init.normal_(parameter, std=size)
    return model.eval()


def losses(model, folder, **settings):
    (trainer := trainer_for(model, folder, max_steps=8, **settings)).train()
    return torch.tensor([line["loss"] for line in trainer.state.log_history[:-1]])


@each_order
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_it_trains_saves_reloads_and_merges(tiny, tmp_path, mode, order):
    stock, targets = tiny("llama"), {"target_modules": ["q_proj", "v_proj", "down_proj"]}
    model, plain = adapted(stock, mode, order, **targets), adapted(stock, None, **targets)
    trainable = [[n for n, p in m.named_parameters() if p.requires_grad] for m in (model, plain)]
    assert trainable[0] == trainable[1]
    ours, theirs = losses(model, tmp_path), losses(plain, tmp_path)
    assert ours[-1] < ours[0] - 0.2 and (ours - theirs).abs().max() < 0.05

    model.eval().save_pretrained(tmp_path / "adapter")
    stock.save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = load(tmp_path / "base", quantization_config=QuantizationConfig(mode))
    untrained, trained = first_output(base), first_output(model)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert error(first_output(reloaded), trained) < 0.005

    merged = model.merge_and_unload()
    assert error(first_output(merged), trained) < 0.02 < 0.2 < error(untrained, trained)
    assert all(isinstance(p, QuantizedWeight) == (p.dim() == 2) for p in merged.parameters())
    merged.save_pretrained(tmp_path / "merged")
    assert error(first_output(load(tmp_path / "merged")), first_output(merged)) < 0.005


def test_trainer_resumes_with_checkpointed_activations(tiny, tmp_path):
    stock = tiny("llama")
    model, other = (adapted(stock, "int4") for _ in range(2))
    losses(model, tmp_path, save_steps=4, gradient_checkpointing=True)
    trainer_for(other, tmp_path / "again", max_steps=8).train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_the_backward_pass_has_no_float_weights(tiny):
    loss = adapted(tiny("llama"), "int4")(IDS, labels=IDS).loss
    used = operators(loss.backward)
    assert "compact_transposed" in used and not used & {"compact_rows", "weight_rows"}


@each_order
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
        ("qwen2", {"target_modules": "all-linear"}),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("gemma", {"target_modules": ["o_proj"], "use_dora": True}),
    ],
)
def test_merging_and_unmerging(tiny, family, settings, safe, order):
    model = with_values(adapted(tiny(family), "int4", order, **settings))
    expected, state = first_output(model), copy.deepcopy(model.state_dict())
    with model.disable_adapter():
        effect = error(first_output(model), expected)
    model.merge_adapter(safe_merge=safe)
    assert error(first_output(model), expected) < min(0.02, effect / 4)
    model.unmerge_adapter()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert error(first_output(dequantize_model(model).merge_and_unload()), expected) < 0.015


def test_an_adapter_on_experts(tiny):
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = with_values(adapted(tiny("mixtral"), "int8", **targets))
    model(IDS, labels=IDS).loss.backward()
    assert all(p.grad.norm() > 0 for p in model.parameters() if p.requires_grad)
    expected = first_output(model)
    merged = model.merge_and_unload()
    assert error(first_output(merged), expected) < 0.02
    assert merged.model.layers[0].mlp.experts.down_proj.bits == 8


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_change_far_below_a_step_survives_merging(tiny, mode):
    stock = tiny("llama", hidden_size=256)
    model = with_values(adapted(stock, mode, target_modules=["o_proj"]), 5e-5)
    layer = model.base_model.model.model.layers[0].self_attn.o_proj
    before, change = layer.weight.dequantize(), layer.get_delta_weight("default").detach()
    assert change.abs().max() < before.abs().max() / 127 / 5
    model.merge_adapter()
    kept = ((layer.weight - before) * change).sum() / change.square().sum()
    assert 0.8 < kept < 1.2


def test_a_broken_adapter_is_not_merged(tiny):
    model = with_values(adapted(tiny("llama"), "int8"))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    before, layer.lora_B["default"].weight.data[0] = layer.weight.dequantize(), torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter()
    assert not layer.merged and torch.equal(layer.weight.dequantize(), before)


@each_order
def test_a_head_that_is_saved_with_the_adapter_is_trained_in_float(tiny, tmp_path, order):
    stock = transformers.BertForSequenceClassification(tiny("bert").config).eval()
    model = adapted(stock, "int8", order, task_type="SEQ_CLS")
    head = model.base_model.model.classifier.modules_to_save["default"]
    model(IDS, labels=torch.tensor([0, 1])).loss.backward()
    head.weight.data -= head.weight.grad
    assert type(head) is nn.Linear and head.weight.grad.norm() > 0
    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(inject_model(stock, quantize="int8"), tmp_path)
    assert error(first_output(reloaded), first_output(model)) < 0.005


def test_transformers_own_adapter_methods(tiny, tmp_path):
    inject_model(tiny("llama"), quantize="int8").save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.prepare_model_for_kbit_training(model)
    model.add_adapter(peft.LoraConfig(r=4))
    with_values(model).save_pretrained(tmp_path / "adapter")
    other = load_model(tmp_path / "base")
    other.load_adapter(tmp_path / "adapter")
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for each in (other, whole):
        assert torch.equal(first_output(each), first_output(model))
