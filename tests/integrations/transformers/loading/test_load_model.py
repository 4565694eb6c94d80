import copy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT

from opdeck import inject_model, load_model, save_model
from opdeck.testing import run_on_ranks

FIXTURE = ROOT / "tests/stored/model-v1"
each_family = pytest.mark.parametrize("family", ["llama", "qwen2", "roberta", "gpt2", "t5"])


@each_family
@pytest.mark.parametrize(("quantize", "dtype"), [("int8", torch.float32), ("int4", torch.bfloat16)])
def test_a_saved_model_gives_the_same_logits(tiny, logits, tmp_path, family, quantize, dtype):
    model = inject_model(tiny(family).to(dtype), quantize=quantize, exclude="0")
    model.tie_weights()  # as trainers do
    model.save_pretrained(tmp_path, safe_serialization=True)
    loaded = load_model(tmp_path)
    assert repr(loaded) == repr(model) and not loaded.training
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert torch.equal(logits(loaded), logits(model))


@each_family
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_loading_a_float_checkpoint_equals_injecting(tiny, logits, tmp_path, family, quantize):
    model = tiny(family)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = load_model(tmp_path, quantize=quantize)
    assert torch.equal(logits(loaded), logits(inject_model(model, quantize=quantize)))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


def test_an_infinity_in_the_configuration_comes_back(tiny, logits, tmp_path):
    model = inject_model(tiny("mamba2", chunk_size=4), quantize="int8")
    save_model(model, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.config.time_step_limit[1] == float("inf")
    assert torch.equal(logits(loaded), logits(model))


def test_a_stored_head_wins_over_a_configuration_that_ties_it(tiny, logits, tmp_path):
    model = tiny("t5")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    expected = logits(inject_model(model, quantize="int8"))
    loaded = load_model(tmp_path, quantize="int8")
    save_model(loaded, tmp_path / "saved")
    assert torch.equal(logits(loaded), expected)
    assert torch.equal(logits(load_model(tmp_path / "saved")), expected)


def sharded_load(folder):
    import transformers

    loaded = load_model(folder, quantize="int8", tp_size=2)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    injected = inject_model(copy.deepcopy(stock), quantize="int8", tp_size=2)
    ids = torch.tensor([[5, 6, 7, 8]])
    with torch.no_grad(), torch.profiler.profile() as profile:
        ours, same, original = (model(ids).logits for model in (loaded, injected, stock))
    assert "opdeck::rotate_pairs" in {event.name for event in profile.events()}
    assert torch.equal(ours, same) and (ours - original).norm() < 0.03 * original.norm()
    assert save_model(loaded, folder / "whole").name == "model.safetensors"
    assert loaded.num_parameters() == stock.num_parameters()
    return sum(p.to_local().numel() for p in loaded.parameters()) / stock.num_parameters()


def sharded_loads(*folders):
    return max(map(sharded_load, folders))


def test_a_rank_keeps_only_its_own_slices(tiny, tmp_path):
    folders = (tmp_path / "usual", tmp_path / "tied under the head's name")
    for folder in folders:
        tiny("llama").save_pretrained(folder)
    path = folders[1] / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    assert all(share < 0.52 for share in run_on_ranks(sharded_loads, 2, *folders))


def test_the_version_1_fixture_opens_whole():
    expected = load_file(FIXTURE / "expected.safetensors")
    model = load_model(FIXTURE)
    with torch.no_grad():
        torch.testing.assert_close(
            model(expected["ids"]).logits, expected["logits"], atol=2e-3, rtol=0
        )
    assert model.generation_config.max_new_tokens == 7


def with_metadata(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = {**file.metadata(), **changes}
    save_file({name: t.clone() for name, t in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p, data: p.write_bytes(data[:-100]), "is damaged"),
        (lambda p, data: p.write_bytes(b""), "is damaged"),
        (lambda p, data: p.write_bytes(data[:-1] + bytes([data[-1] ^ 1])), "tensor .* checksum"),
        (lambda p, data: p.write_bytes(data.replace(b"silu", b"relu")), "manifest fails"),
        (lambda p, data: with_metadata(p, **{"opdeck.version": "2"}), "format version 2"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage, message):
    path = Path(shutil.copy(FIXTURE / "opdeck.safetensors", tmp_path))
    damage(path, path.read_bytes())
    with pytest.raises(ValueError, match=rf"opdeck\.safetensors.*{message}"):
        load_model(tmp_path)


def test_a_bad_float_checkpoint_is_refused_by_name(tiny, tmp_path):
    tiny("qwen2").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({**tensors, "model.norm.weight": torch.ones(3)}, path)
    with pytest.raises(ValueError, match=r"model\.norm\.weight has shape \[3\]"):
        load_model(tmp_path)
    del tensors["lm_head.weight"]
    save_file(tensors, path)
    with pytest.raises(ValueError, match=r"holds no tensor lm_head\.weight"):
        load_model(tmp_path, quantize="int8")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load_model(tmp_path)


def test_a_quantized_file_is_not_quantized_again():
    with pytest.raises(ValueError, match="already quantized to int4"):
        load_model(FIXTURE, quantize="int8")


@pytest.mark.parametrize("name", ["AutoModelForCausalLM", "AutoModel", "LlamaModel"])
@pytest.mark.filterwarnings("ignore:.*does not use")
def test_another_model_class(tiny, tmp_path, name):
    import transformers

    tiny("llama").save_pretrained(tmp_path)
    gguf = ROOT / "tests/quantization/formats/foreign" / "llama-Q4_0.gguf"
    for source in (tmp_path, FIXTURE.parent.parent / "stored/bcdf629/llama", gguf):
        options = {"quantize": "int8"} if source == tmp_path else {}
        model, whole = (
            load_model(source, model_class=c, **options)
            for c in (getattr(transformers, name), None)
        )
        assert hasattr(model, "lm_head") == ("Causal" in name)
        outputs = [each.base_model(torch.tensor([[5, 6]]))[0] for each in (model, whole)]
        assert torch.equal(*outputs)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_missing_shards_and_a_bad_index_are_named(tiny, tmp_path, quantize):
    inject_model(tiny("llama"), quantize=quantize).save_pretrained(tmp_path, max_shard_size="50KB")
    shard, index = min(tmp_path.glob("model-*")), tmp_path / "model.safetensors.index.json"
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load_model(tmp_path)
    for text in ('{"metadata": {}}', "{"):
        index.write_text(text)
        with pytest.raises(ValueError, match=f"{index.name} is damaged"):
            load_model(tmp_path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load_model(tmp_path)


def test_damaged_weights_are_not_blamed_on_an_empty_json_file(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "added_tokens.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load_model(tmp_path)
