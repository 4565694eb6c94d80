"""Saved folders of models with compact weights."""

import json

import pytest
import torch
from compact_forms import (
    MXFP4,
    PORTABLE,
    Q4_0,
    Q4_K,
    Q6_K,
    ZEROS,
    assert_same,
    assert_same_weights,
    compact_weight,
    with_compact_weights,
)
from models import first_output
from safetensors.torch import load_file, save_file
from support import ROOT

from opdeck import inject_model, load_model
from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.quantization.formats import compact_parts, compressed_tensors

STORED = ROOT / "tests/stored/model-v3"
EVERY = [(packing, 4, 32) for packing in SCHEMES]
OURS = {"opdeck": {}}


def notes_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["opdeck"]


@pytest.mark.parametrize(
    ("family", "forms", "changes"),
    [
        ("llama", PORTABLE, {"intermediate_size": 544}),
        ("llama", PORTABLE[1:], {"hidden_size": 72, "intermediate_size": 100}),
        ("qwen2", EVERY, {"num_hidden_layers": 3}),
        ("llama", [Q6_K, Q4_K], {}),
        ("mixtral", [ZEROS, Q6_K], {}),
        ("mixtral", [Q4_K], {}),
        ("gpt_oss", [MXFP4], {}),
        ("gpt2", [ZEROS], {}),
        ("gpt_neox", [ZEROS], {}),  # whose head has another name in the file
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_opens_to_the_same_bytes_and_outputs(tiny, tmp_path, family, forms, changes, dtype):
    model = with_compact_weights(tiny(family, **changes).to(dtype), forms)
    model.save_pretrained(tmp_path)
    opened = load_model(tmp_path)
    assert_same_weights(opened, model)
    assert notes_of(tmp_path)["version"] == 3
    assert torch.equal(first_output(opened), first_output(model))

    resumed = with_compact_weights(tiny(family, **changes).to(dtype), forms)
    resumed.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_weights(resumed, model)
    assert torch.equal(first_output(resumed), first_output(model))


@pytest.mark.parametrize(("forms", "most"), [([Q6_K, Q4_K], 1.01), ([Q4_0], 1.01), ([ZEROS], 1.2)])
def test_the_file_is_about_as_large_as_the_weights(tiny, tmp_path, forms, most):
    """In compressed-tensors' layout, scales that are multiples take fp32."""
    model = tiny("llama", hidden_size=256, intermediate_size=1024, vocab_size=32)
    with_compact_weights(model, forms).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    assert size < most * sum(parameter.nbytes for parameter in model.parameters())


def test_experts_show_their_kind_of_codes(tiny):
    assert "down_proj=[4, 64, 96] fp4" in repr(with_compact_weights(tiny("mixtral"), [MXFP4]))


def test_a_folder_of_tiles_keeps_version_2(tiny, tmp_path):
    inject_model(tiny("llama"), quantize="int8").save_pretrained(tmp_path)
    assert notes_of(tmp_path)["version"] == 2 and "compact" not in notes_of(tmp_path)


@pytest.mark.parametrize("name", ["portable", "tiles"])
def test_the_version_3_fixtures_open_whole(name):
    expected = load_file(STORED / f"{name}.safetensors")
    weights = dict(load_model(STORED / name).named_parameters())
    for key, values in expected.items():
        assert weights[key].packing in SCHEMES and torch.equal(weights[key].dequantize(), values)


@pytest.mark.parametrize("form", PORTABLE, ids=str)
@pytest.mark.parametrize("as_tiles", [False, True])
def test_a_shard_is_read_from_its_own_parts(form, as_tiles):
    weight = compact_weight(*form, (96, 768))
    parts, _ = compressed_tensors.write(weight, True, as_tiles=as_tiles)
    settings = compressed_tensors.with_form(OURS, compact_parts.form_of(weight))
    assert_same(compressed_tensors.read(parts, settings), weight)
    # With no notes, a product of a code and an fp32 scale may be rounded in another place.
    unnoted = compressed_tensors.read(parts, OURS).dequantize()
    torch.testing.assert_close(unnoted, weight.dequantize(), rtol=0, atol=1e-6)
    for dim, start, stop in ((0, 32, 96), (1, 256, 768), (1, 384, 768), (1, 64, 192)):
        own = compressed_tensors.narrowed(parts, settings, dim, start, stop)
        shard, expected = (
            compressed_tensors.read(own, settings),
            weight.narrow(dim, start, stop - start),
        )
        assert torch.equal(shard, expected) and shard.nbytes == expected.nbytes


@pytest.mark.parametrize(("bits", "rows"), [(4, 12), (5, 48), (6, 30)])
def test_a_shard_never_starts_inside_a_word_of_zero_points(bits, rows):
    weight = compact_weight("zero points, float16", bits, 32, (rows, 64))
    parts, _ = compressed_tensors.write(weight, True)
    assert compressed_tensors.narrowed(parts, OURS, 0, rows // 2, rows) is None


@pytest.mark.parametrize("form", [ZEROS, ("signed, multiples", 8, 32)], ids=str)
def test_fitted_units_need_no_part_that_other_tools_lack(form):
    weight = compact_weight(*form, (512, 576)).copy_(torch.randn(512, 576) / 50)
    assert "{}_units" not in compressed_tensors.write(weight, True)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, key: t[f"{key}_scheme"][4].fill_(7), "names no scheme"),
        (lambda t, key: t[f"{key}_scheme"][2].fill_(5), "packed is"),
        (lambda t, key: t.pop(f"{key}_scheme"), "lacks its weight_scheme"),
        (lambda t, key: t.update({f"{key}_scale": torch.ones(1)}), "both a weight_tiles and"),
    ],
)
def test_damaged_tiles_are_refused_by_name(tiny, tmp_path, change, message):
    with_compact_weights(tiny("llama"), [Q4_K]).save_pretrained(tmp_path)
    tensors = {k: t.clone() for k, t in load_file(tmp_path / "model.safetensors").items()}
    change(tensors, "model.layers.1.mlp.up_proj.weight")
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"up_proj.*{message}"):
        load_model(tmp_path)


def record():
    """Wrote the fixtures. A stored file is never written again."""
    import transformers as hf

    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    STORED.mkdir()
    for name, forms in (("portable", PORTABLE[:3] + PORTABLE[6:9]), ("tiles", [Q6_K, Q4_K, MXFP4])):
        model = with_compact_weights(hf.LlamaForCausalLM(config), forms)
        model.save_pretrained(STORED / name)
        weights = {n: p for n, p in model.named_parameters() if isinstance(p, QuantizedWeight)}
        save_file({n: w.dequantize() for n, w in weights.items()}, STORED / f"{name}.safetensors")


if __name__ == "__main__":
    record()
