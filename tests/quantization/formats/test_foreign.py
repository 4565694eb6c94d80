"""Checkpoints that GPTQModel, AutoAWQ and llm-compressor wrote, against their own dequantizers."""

import copy
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from models import IDS, error, first_output
from safetensors.torch import load_file, save_file
from support import ROOT, native_only, operators, run_python

from opdeck import dequantize_model, inject_model, load_model
from opdeck.nn import QuantizedLinear

FOLDER = ROOT / "tests/quantization/formats/foreign"
WITH_VALUES = ["awq", "gptq-4", "gptq-4-act-order", "gptq-8", "gptq-2-v2"]
COMPRESSED = ["w4a16", "w4a16-asym", "w8a8"]
uses_native_kernels = native_only("linear")


def layers_of(model):
    found = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    assert len(found) == 7 and {layer.weight.packing for layer in found.values()} != {"rows"}
    return found


def by_transformers(name):
    return transformers.AutoModelForCausalLM.from_pretrained(FOLDER / name, dtype=torch.float32)


@pytest.mark.parametrize("name", WITH_VALUES)
def test_the_values_are_the_tools_own(name):
    layers = layers_of(load_model(FOLDER / name))
    values = {key: layer.dequantize().half() for key, layer in layers.items()}
    torch.testing.assert_close(
        values, load_file(FOLDER / name / "expected.safetensors"), rtol=0, atol=0
    )
    assert any(m.weight.packing == "reordered" for m in layers.values()) == ("order" in name)


@pytest.mark.parametrize("name", COMPRESSED)
def test_the_values_are_compressed_tensors_own(name):
    theirs = by_transformers(name)
    first_output(theirs)  # which decompresses it
    for key, layer in layers_of(load_model(FOLDER / name)).items():
        assert torch.equal(layer.dequantize(), theirs.get_submodule(key).weight)


@pytest.mark.parametrize("name", WITH_VALUES + COMPRESSED)
def test_it_runs_trains_and_saves_on_our_kernels(name, tmp_path):
    model = load_model(FOLDER / name)
    plain, logits = dequantize_model(copy.deepcopy(model)), first_output(model)
    assert 0 < error(logits, first_output(plain)) < 0.03
    kernel = "quantized_linear" if name in ("gptq-4-act-order", "w8a8") else "compact_linear"
    assert kernel in operators(lambda: first_output(model))
    model.save_pretrained(tmp_path)
    for twin in (load_model(tmp_path), pickle.loads(pickle.dumps(model))):
        assert torch.equal(first_output(twin), logits)
    for each in (model, plain):
        each(IDS, labels=IDS).loss.backward()
    assert error(*(each.model.embed_tokens.weight.grad for each in (model, plain))) < 0.05


def test_quantize_applies_to_what_is_left_in_float():
    plain, whole = (load_model(FOLDER / "gptq-4", quantize=mode) for mode in (None, "int8"))
    assert type(plain.lm_head) is torch.nn.Linear and whole.lm_head.bits == 8
    assert torch.equal(*(model.model.layers[0].mlp.up_proj.weight for model in (plain, whole)))


@pytest.mark.parametrize("name", COMPRESSED[:2])
@pytest.mark.parametrize("has_run", [False, True])
def test_injecting_takes_over_a_compressed_tensors_model(name, has_run, tmp_path):
    model = by_transformers(name)
    packed = model.get_memory_footprint()
    if has_run:
        first_output(model)
    inject_model(model)
    assert torch.equal(first_output(model), first_output(load_model(FOLDER / name)))
    assert layers_of(model) and model.get_memory_footprint() < 1.03 * packed
    model.save_pretrained(tmp_path)
    assert torch.equal(first_output(load_model(tmp_path)), first_output(model))


def test_verifying_does_not_unpack_a_compressed_tensors_model():
    model = inject_model(by_transformers("w4a16"), verify=IDS)
    assert torch.equal(first_output(model), first_output(load_model(FOLDER / "w4a16")))


@pytest.mark.parametrize("is_reordered", [False, True])
def test_asymmetric_8_bit_codes_are_held_exactly(tmp_path, is_reordered):
    folder = Path(shutil.copytree(FOLDER / "gptq-8", tmp_path / "model"))
    tensors, key = load_file(FOLDER / "gptq-8/model.safetensors"), "model.layers.0.mlp.up_proj"
    tensors[f"{key}.qzeros"] = tensors[f"{key}.qzeros"] - 0x20202020
    groups = tensors[f"{key}.g_idx"]
    if is_reordered:
        groups = tensors[f"{key}.g_idx"] = groups[torch.randperm(len(groups))]
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    layer = (model := load_model(folder)).get_submodule(key)
    assert layer.weight.packing == "zero points, float16" + ", reordered" * is_reordered
    codes = tensors[f"{key}.qweight"].T.contiguous().view(torch.uint8)
    values = (codes - 96.0) * tensors[f"{key}.scales"].T[:, groups].float()
    assert torch.equal(layer.dequantize(), values)
    x = torch.randn(3, layer.in_features)
    assert "compact_linear" in operators(lambda: layer(x)) and error(layer(x), x @ values.T) < 0.01
    model.save_pretrained(tmp_path / "saved")
    for twin in (load_model(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert twin.get_submodule(key).weight.packing == layer.weight.packing
        assert torch.equal(first_output(twin), first_output(model))


@pytest.mark.parametrize(("name", "bits"), [("awq", 4.75), ("gptq-4", 4.75), ("gptq-8", 8.5)])
def test_fp16_scales_stay_fp16(name, bits):
    for layer in layers_of(load_model(FOLDER / name)).values():
        assert layer.weight.packing.endswith("float16") and layer.group_size == 32
        assert 8 * layer.weight.element_size() <= bits


def first_group(settings):
    return settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-4", lambda s: s.update(bits=3), "not 3"),
        ("gptq-4", lambda s: s.update(checkpoint_format="marlin"), "not marlin"),
        ("gptq-4", lambda s: s.update(quant_method="bitsandbytes"), "quantized by bitsandbytes"),
        ("awq", lambda s: s.update(version="gemv"), "gemv"),
        ("w4a16", lambda s: first_group(s).update(type="float"), "float4"),
        ("w4a16", lambda s: s.update(transform_config={"config_groups": {"u": 1}}), "transform"),
        ("w4a16", lambda s: first_group(s).update(symmetric=False), "no zero point"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, name, change, message):
    path = Path(shutil.copytree(FOLDER / name, tmp_path / "model"), "config.json")
    change((config := json.loads(path.read_text()))["quantization_config"])
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}.*{message}"):
        load_model(path.parent)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq-4", "scales", None, "lacks its scales"),
        ("gptq-4", "scales", lambda t: t * torch.nan, "NaN"),
        ("gptq-4", "g_idx", lambda t: t + 1, "g_idx"),
        ("awq", "qzeros", lambda t: t[:1], "zero points are"),
        ("w4a16", "weight_scale", lambda t: t[:5], "scales"),
        ("w4a16", "weight_packed", None, "lacks its weight_packed"),
        ("w4a16-asym", "weight_zero_point", None, "no zero point"),
        ("w8a8", "weight_scale", None, "lacks its weight_scale"),
    ],
)
def test_a_damaged_layer_is_refused_by_name(tmp_path, name, part, change, message):
    path = Path(shutil.copytree(FOLDER / name, tmp_path / "model"), "model.safetensors")
    tensors, key = (
        {n: t.clone() for n, t in load_file(path).items()},
        f"model.layers.0.mlp.up_proj.{part}",
    )
    tensor = tensors.pop(key)
    save_file(tensors | ({key: change(tensor)} if change else {}), path)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*up_proj.*{message}"):
        load_model(path.parent)


def test_every_kind_of_weight_on_another_device(tiny, tmp_path):
    inject_model(tiny("mixtral"), quantize="int4").save_pretrained(tmp_path / "mixtral")
    run_python(
        """
        import sys, torch, opdeck

        ids = torch.tensor([[5, 6, 7]])
        for source in sys.argv[2:]:
            model = opdeck.load_model(source)
            expected = model(ids).logits
            there = model.to("sim")(ids.to("sim")).logits.cpu()
            floats = opdeck.dequantize_model(opdeck.load_model(source))  # sim rounds no input
            torch.testing.assert_close(there, floats(ids).logits)
            model.generate(ids.to("sim"), min_new_tokens=10, max_new_tokens=10)
            model.save_pretrained(sys.argv[1])
            assert torch.equal(opdeck.load_model(sys.argv[1])(ids).logits, expected)
        """,
        *(tmp_path / "saved", tmp_path / "mixtral", FOLDER / "gptq-4-act-order", FOLDER / "awq"),
        DS_ACCELERATOR="sim",
    )


@pytest.mark.parametrize("name", ["awq", "gptq-4-act-order"])
@pytest.mark.filterwarnings("error:some quantized weights load as floats")
def test_a_mixture_whose_experts_are_a_checkpoints_layers(tiny, tmp_path, name):
    stored, sizes = load_file(FOLDER / name / "model.safetensors"), {"intermediate_size": 64}
    tiny("mixtral", num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    tensors = {n: t.clone() for n, t in load_file(tmp_path / "model.safetensors").items()}
    for key in [key for key in tensors if ".experts." in key]:
        del tensors[key]
        layer = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}[key.split(".")[-2]]
        for part in (part for part in stored if layer in part):
            tensors[key.replace("weight", part.rpartition(".")[2])] = stored[part].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    config, theirs = (
        json.loads((f / "config.json").read_text()) for f in (tmp_path, FOLDER / name)
    )
    config["quantization_config"] = theirs["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))

    model, values = load_model(tmp_path), load_file(FOLDER / name / "expected.safetensors")
    both = torch.cat([values[f"model.layers.0.mlp.{part}_proj"] for part in ("gate", "up")])
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    assert stack.bits == 4 and torch.equal(stack.dequantize().half(), both.expand(4, -1, -1))
    assert error(first_output(model), first_output(dequantize_model(copy.deepcopy(model)))) < 0.03
    model.save_pretrained(tmp_path)
    assert torch.equal(first_output(load_model(tmp_path)), first_output(model))
