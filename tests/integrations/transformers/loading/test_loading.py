"""`from_pretrained` with a `QuantizationConfig`."""

import copy
import json
import sys

import pytest
import torch
import transformers
from models import IDS, error, first_output
from support import run_python
from transformers import AutoModelForCausalLM

from opdeck import QuantizationConfig, dequantize_model, inject_model, load_model
from opdeck.nn import QuantizedWeight

pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")
INT8 = {"quantization_config": QuantizationConfig("int8")}


@pytest.fixture
def llama(tiny, tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    return model


def floats_of(model):
    return [
        n for n, p in model.named_parameters() if p.dim() > 1 and type(p) is not QuantizedWeight
    ]


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize(
    "family",
    ["llama", "gemma", "gpt2", "gpt_neox", "mixtral", "gpt_oss", "roberta", "t5", "vit", "whisper"],
)
def test_it_equals_injecting(tiny, tmp_path, family, mode):
    (stock := tiny(family)).save_pretrained(tmp_path, max_shard_size="100KB")
    model = type(stock).from_pretrained(tmp_path, quantization_config=QuantizationConfig(mode))
    for each in (model, load_model(tmp_path, quantize=mode)):
        expected = inject_model(copy.deepcopy(stock), quantize=mode)
        assert repr(each) == repr(expected) and floats_of(each) == floats_of(expected)
        assert torch.equal(first_output(each), first_output(expected))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_float_model_is_never_in_memory(tiny, tmp_path, dtype):
    stock = tiny("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    size = stock.get_memory_footprint()
    stock.to(dtype).save_pretrained(tmp_path / "large")
    tiny("llama").save_pretrained(tmp_path / "small")
    run_python(f"""
        import pathlib, re, opdeck

        def memory(name):
            return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

        opdeck.load_model({str(tmp_path / "small")!r}, quantize="int8")
        before = memory("VmRSS")
        opdeck.load_model({str(tmp_path / "large")!r}, quantize="int8")
        share = (memory("VmHWM") - before) / {size}
        assert share < 0.6, share
    """)


def test_subfolder_revision_and_exclude(llama, tmp_path):
    llama.save_pretrained(tmp_path / "inner")
    config = QuantizationConfig("int4", exclude=["lm_head"])
    options = {"subfolder": "inner", "revision": "main", "quantization_config": config}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert floats_of(model) == ["model.embed_tokens.weight"]
    assert model.config.quantization_config == config


@pytest.mark.parametrize("device_map", ["cpu", "auto", {"": "cpu"}])
def test_a_device_map(llama, tmp_path, device_map):
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, **INT8)
    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map=device_map)
    expected = first_output(inject_model(llama, quantize="int8"))
    assert torch.equal(first_output(model), expected) and torch.equal(first_output(again), expected)


def test_offloaded_layers_stay_in_float(tiny, tmp_path):
    (stock := tiny("gpt2")).save_pretrained(tmp_path)
    places = dict.fromkeys(("wte", "wpe", "h.0", "ln_f"), "cpu") | {"h.1": "disk"}
    places = {f"transformer.{name}": place for name, place in places.items()} | {"lm_head": "cpu"}
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    with pytest.warns(UserWarning, match="stay in float"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, **options, **INT8)
    assert len(floats_of(model)) == 1 + 4 and model.lm_head.bits == 8
    assert error(first_output(model), first_output(stock)) < 0.02
    inject_model(stock, quantize="int8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"cannot be offloaded, as 'transformer\.h\.1'"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **options)


def test_modules_that_are_kept_in_fp32(tiny, tmp_path):
    (stock := tiny("t5")).save_pretrained(tmp_path)
    load = type(stock).from_pretrained
    inject_model(stock, quantize="int8").save_pretrained(tmp_path / "saved")
    dtypes = {n: p.dtype for n, p in load(tmp_path, dtype=torch.float16).named_parameters()}
    models = (
        load(tmp_path, dtype=torch.float16, **INT8),
        load(tmp_path / "saved", dtype=torch.float16),
    )
    for model in models:
        assert {name: p.dtype for name, p in model.named_parameters()} == dtypes
        assert error(first_output(model), first_output(stock)) < 0.03
    assert sum(".wo." in name for name in floats_of(models[0])) == 4


def test_another_dtype_leaves_the_rotary_frequencies(llama, tmp_path):
    expected = llama.model.rotary_emb.inv_freq
    inject_model(llama, quantize="int8").save_pretrained(tmp_path)
    for load in (load_model, AutoModelForCausalLM.from_pretrained):
        model = load(tmp_path, dtype=torch.bfloat16)
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
        assert torch.equal(model.model.rotary_emb.inv_freq, expected)
        assert torch.equal(model.lm_head.dequantize(torch.float32), llama.lm_head.weight)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_unused_tensors_are_reported(llama, tmp_path, is_quantized):
    if is_quantized:
        inject_model(llama, quantize="int8").save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"num_hidden_layers": 1}))
    options = {} if is_quantized else INT8
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert "model.layers.1.mlp.up_proj.weight" in report["unexpected_keys"]
    with pytest.raises(ValueError, match=r"no place for its tensor model\.layers\.1"):
        load_model(tmp_path, quantize="int8")


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_new_head_stays_float_and_trainable(tiny, tmp_path, is_quantized):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    tiny("bert").save_pretrained(tmp_path)
    options = {} if is_quantized else INT8
    if is_quantized:
        load_model(tmp_path, quantize="int8").save_pretrained(tmp_path)
    model = load(tmp_path, num_labels=3, **options)
    assert type(model.classifier) is torch.nn.Linear and model.bert.pooler.dense.bits == 8
    model(IDS, labels=torch.tensor([0, 2])).loss.backward()
    assert model.classifier.weight.grad.norm() > 0

    (model if is_quantized else dequantize_model(model)).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(tmp_path, num_labels=5, **options)
    wider = load(tmp_path, num_labels=5, ignore_mismatched_sizes=True, **options).classifier
    assert type(wider) is torch.nn.Linear and wider.weight.shape == (5, 64)


def test_bad_requests(llama, tmp_path):
    with pytest.raises(ValueError, match="'int8' or 'int4', not 'fp8'"):
        QuantizationConfig("fp8")
    with pytest.raises(ValueError, match="no module's name matches 'head'"):
        load_model(tmp_path, quantize="int8", exclude="head")
    llama.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    llama.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj: .* NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **INT8)


@pytest.mark.parametrize("first", ["import opdeck", "from transformers import LlamaForCausalLM"])
def test_importing_opdeck_is_enough(llama, tmp_path, first):
    inject_model(llama, quantize="int8").save_pretrained(tmp_path)
    run_python(f"""
        import sys
        sys.modules["compressed_tensors"] = None
        {first}
        import opdeck, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        assert model.lm_head.bits == 8
    """)


def test_an_old_transformers_is_refused(llama, tmp_path):
    run_python(f"""
        import pytest, sys, transformers
        transformers.LlamaForCausalLM  # importing it replaces the package's module
        sys.modules["transformers"].__version__ = "5.5.0"
        import opdeck

        model = transformers.LlamaForCausalLM.from_pretrained({str(tmp_path)!r})
        model.save_pretrained({str(tmp_path / "float")!r})
        opdeck.inject_model(model, quantize="int8")
        for call in (model.save_pretrained, opdeck.load_model, opdeck.QuantizationConfig):
            with pytest.raises(ImportError, match="5.17 or later, not 5.5.0"):
                call("int8")
    """)
