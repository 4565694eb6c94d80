"""`save_pretrained` on whatever holds quantized weights."""

import copy
import json
import os
import re
import shutil
import signal

import pytest
import torch
from file_steps import needs_modes
from models import first_output
from safetensors.torch import load_file
from support import ROOT
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

from opdeck import dequantize_model, inject_model, load_model
from opdeck.integrations.transformers import load_state_dict_hook
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.ops import quantize
from opdeck.testing import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")
load = AutoModelForCausalLM.from_pretrained
SHARDS = {"max_shard_size": "30KB"}


@pytest.fixture
def int8(tiny):
    return lambda **changes: inject_model(tiny("llama", **changes), quantize="int8")


def assert_reopens(folder, model):
    for opened in (type(model).from_pretrained(folder), load_model(folder)):
        assert torch.equal(first_output(opened), first_output(model))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize(
    "family", ["llama", "gemma", "gpt2", "gpt_neox", "mixtral", "gpt_oss", "roberta", "t5", "vit"]
)
def test_it_reopens_and_saves_again(tiny, tmp_path, family, mode):
    model = inject_model(tiny(family), quantize=mode)
    model.save_pretrained(tmp_path, **SHARDS)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    opened = type(model).from_pretrained(tmp_path)
    assert repr(opened) == repr(model)
    assert opened.get_memory_footprint() == model.get_memory_footprint()
    assert opened.save_pretrained(tmp_path) is None and len(list(tmp_path.glob("model*"))) == 1
    assert (tmp_path / "model.safetensors").stat().st_size < 1.4 * model.get_memory_footprint()
    assert_reopens(tmp_path, model)


@pytest.mark.parametrize(
    "family",
    [
        "granitemoe",  # renames its experts by their whole names
        "youtu",  # zeroes a row of its embedding after loading
        "falcon_mamba",  # computes otherwise if its configuration says that it is quantized
    ],
)
def test_models_that_load_in_their_own_way(tiny, tmp_path, family):
    model, other = (inject_model(tiny(family), quantize="int8") for _ in range(2))
    model.save_pretrained(tmp_path)
    assert_reopens(tmp_path, model)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(first_output(other), first_output(model))


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_widths_that_no_group_divides(tiny, tmp_path, mode):
    model = inject_model(tiny("llama", hidden_size=72, intermediate_size=101), quantize=mode)
    model.save_pretrained(tmp_path)
    assert_reopens(tmp_path, model)


def test_a_submodule_and_another_head(int8, tmp_path):
    model = int8()
    model.model.save_pretrained(tmp_path / "bare")
    model.save_pretrained(tmp_path / "whole")
    assert_reopens(tmp_path / "bare", model.model)
    assert torch.equal(first_output(load(tmp_path / "bare")), first_output(model))
    bare = AutoModel.from_pretrained(tmp_path / "whole")
    assert torch.equal(first_output(bare), first_output(model.model))


def place_layers(model):
    model.lm_head = QuantizedLinear.from_float(model.lm_head)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = QuantizedLinear.from_float(mlp.up_proj, 4)


def place_weight(bits, symmetric):
    def place(model):
        layer = model.model.layers[1].mlp.up_proj
        codes = quantize(layer.weight.detach(), bits, 32, symmetric=symmetric)
        layer.weight = nn.Parameter(QuantizedWeight.from_quantized(codes))

    return place


@pytest.mark.parametrize(
    "place", [place_layers, *(place_weight(b, s) for b in (2, 4, 8) for s in (True, False))]
)
def test_weights_that_were_placed_by_hand(tiny, tmp_path, place):
    place(model := tiny("qwen2"))
    model.save_pretrained(tmp_path)
    opened = load(tmp_path)
    for name, weight in model.named_parameters():
        assert type(opened.get_parameter(name)) is type(weight)
        # A signed code comes back as an unsigned one and an offset, which fp32 rounds twice.
        torch.testing.assert_close(opened.get_parameter(name) + 0, weight + 0, rtol=0, atol=2e-8)
    torch.testing.assert_close(first_output(opened), first_output(model), atol=1e-3, rtol=0)


def test_a_given_state_dict_a_variant_and_another_rank(int8, tmp_path):
    model, other = int8(), int8()
    model.save_pretrained(tmp_path, is_main_process=False)
    assert names(tmp_path) == []
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, state_dict=other.state_dict(), variant="other")
    assert_reopens(tmp_path, model)
    assert torch.equal(first_output(load(tmp_path, variant="other")), first_output(other))


def test_a_configuration_that_is_saved_afterwards_still_fits(int8, tmp_path):
    (model := int8()).save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert_reopens(tmp_path, model)
    plain = AutoModelForCausalLM.from_config(model.config).eval()
    plain.save_pretrained(tmp_path / "float")
    assert "quantization_config" not in (tmp_path / "float/config.json").read_text()


@pytest.mark.parametrize("first", ["float", "int8", "int8 shards", "version 1"])
@pytest.mark.parametrize("second", ["float", "float shards", "int8", "int8 shards"])
def test_the_newer_save_wins(tiny, int8, tmp_path, first, second):
    if first == "float" and second.startswith("float"):
        pytest.skip("opdeck has no part in it")
    for kind, layers in ((first, 2), (second, 1)):
        model = (
            int8(num_hidden_layers=layers)
            if "int8" in kind
            else tiny("llama", num_hidden_layers=layers)
        )
        if kind == "version 1":
            shutil.copytree(ROOT / "tests/stored/bcdf629/llama", tmp_path, dirs_exist_ok=True)
        else:
            model.save_pretrained(tmp_path, **SHARDS if "shards" in kind else {})
    model.save_pretrained(alone := tmp_path / "alone", **SHARDS if "shards" in second else {})
    assert names(tmp_path) == ["alone", *names(alone)]
    for opened in (load(tmp_path), load_model(tmp_path)):
        torch.testing.assert_close(first_output(opened), first_output(model))


@needs_modes
def test_the_files_follow_the_umask(int8, tmp_path):
    before = os.umask(0o022)
    try:
        int8().save_pretrained(tmp_path, **SHARDS)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o644}


def test_a_full_disk_names_the_folder_and_keeps_the_earlier_save(int8, tmp_path):
    resource = pytest.importorskip("resource", reason="Windows cannot limit the size of files")
    (first := int8()).save_pretrained(tmp_path)
    second, before, limits = int8(), names(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=re.escape(f"cannot write {tmp_path}")):
            second.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert names(tmp_path) == before
    assert_reopens(tmp_path, first)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        ("model.safetensors", lambda data: data[:-100], "damaged"),
        ("model.safetensors", lambda data: b"", "damaged"),
        ("config.json", lambda data: data.replace(b'"version": 2', b'"version": 4'), "version 4"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(int8, tmp_path, name, damage, message):
    int8().save_pretrained(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    for opening in (load, load_model):
        with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}"):
            opening(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generation_settings_as_windows_editors_save_them(int8, tmp_path, encoding):
    (model := int8()).generation_config.eos_token_id = 7
    model.save_pretrained(tmp_path)
    clean, path = load_model(tmp_path).generation_config, tmp_path / "generation_config.json"
    text = path.read_text(encoding="utf-8")
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert load_model(tmp_path).generation_config == clean and clean.eos_token_id == 7

    path.write_text(text.replace("}", ",}"), encoding=encoding)
    with pytest.raises(OSError, match=r"generation_config\.json is not valid JSON"):
        load_model(tmp_path)
    with pytest.warns(UserWarning, match="lm_head"):
        load_model(tmp_path, model_class=AutoModel)  # which does not generate


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_files_as_windows_editors_save_them(int8, tmp_path, name):
    (model := int8()).save_pretrained(tmp_path, **SHARDS)
    text = (tmp_path / name).read_text(encoding="utf-8").replace("{", '{"_note": "é",', 1)
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / name).write_text(text, encoding=encoding)
        with pytest.raises((OSError, ValueError), match=rf"{name} is.*(BOM|can't decode)"):
            load_model(tmp_path)
    (tmp_path / name).write_text(text, encoding="utf-8", newline="\r\n")
    assert_reopens(tmp_path, model)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_the_version_2_fixtures_open_whole(name):
    folder = ROOT / "tests/stored/model-v2"
    expected = load_file(folder / "expected.safetensors")[name]
    torch.testing.assert_close(first_output(load(folder / name)), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "family", ["llama", "gemma", "gpt2", "mixtral", "gpt_oss", "roberta", "t5"]
)
def test_dequantizing_gives_an_ordinary_model(tiny, tmp_path, family):
    stock = tiny(family)
    inject_model(copy.deepcopy(stock), quantize="int8").save_pretrained(tmp_path)
    model = type(stock).from_pretrained(tmp_path)
    assert dequantize_model(model) is model and not hasattr(model, "hf_quantizer")
    assert repr(model) == repr(inject_model(copy.deepcopy(stock)))
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert type(ours) is nn.Parameter and ours.requires_grad
        assert (ours - theirs).abs().max() <= theirs.abs().max() / 253
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    torch.testing.assert_close(
        first_output(type(stock).from_pretrained(tmp_path)), first_output(model)
    )
    assert first_output(inject_model(model.half(), quantize="int4")).isfinite().all()


def save_on_every_rank(model, folder):
    for target in (folder / str(torch.distributed.get_rank()), *[folder / "shared"] * 3):
        model.save_pretrained(target)


def test_any_rank_may_save_even_into_one_folder(int8, tmp_path):
    run_on_ranks(save_on_every_rank, 2, model := int8(), tmp_path)
    assert names(tmp_path / "shared") == names(tmp_path / "1")
    for name in ("shared", "1"):
        assert_reopens(tmp_path / name, model)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2", "mixtral", "gpt_oss"])
def test_a_float_model_takes_a_saved_files_values_and_not_its_codes(tiny, tmp_path, family):
    (model := inject_model(tiny(family), quantize="int4")).save_pretrained(tmp_path)
    tensors, expected = load_file(tmp_path / "model.safetensors"), dequantize_model(model)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*_(scale|tiles)"):
        (plain := tiny(family)).load_state_dict(tensors)
    plain.register_load_state_dict_pre_hook(load_state_dict_hook)
    for other in (plain, dequantize_model(inject_model(tiny(family), quantize="int8"))):
        other.load_state_dict(tensors)
        torch.testing.assert_close(other.state_dict(), expected.state_dict())
