"""How int4 shares its bytes out among a model's layers."""

import copy
import math

import pytest
import torch
import transformers
from torch import nn

import opdeck
from opdeck import inject_model
from opdeck.bench.engines.quality import divergences
from opdeck.inject.quantize import planning
from opdeck.nn.layers import matrices

DEEP = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 3000, "num_hidden_layers": 4}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
GRANITE = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 28}
GRANITE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 100352}
GRANITE |= {"tie_word_embeddings": True}
# The bits that a weight of each of GGUF's types takes in a file.
GGUF_BITS = {
    ("iq4, multiples", 4, 32): 4.25,
    ("iq4, float16", 4, 32): 4.5,
    ("offsets, multiples", 5, 32): 5.5,
    ("signed, float16", 5, 32): 5.5,
    ("signed, multiples", 6, 16): 6.5625,
    ("signed, float16", 8, 32): 8.5,
}


def uniform(stock, monkeypatch):
    """Tiles, with the bits that the first release gave each layer."""
    with monkeypatch.context() as patch:
        patch.setattr(planning, "saves_itself", lambda model: False)
        return inject_model(copy.deepcopy(stock), quantize="int4")


def bytes_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def planned(sizes, **options):
    """The precision and shape of each matrix of a Llama that has no values."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    plan = planning.plan_quantization(model, "int4", set(), **options)
    shapes = {name: matrices(model.get_submodule(name))["weight"].shape for name in plan}
    return {name: (precision, shapes[name]) for name, (precision,) in plan.items()}


# What llama-quantize's Q4_K_M takes for the matrices of SmolLM2-135M and of granite-4.0-350m.
@pytest.mark.parametrize(("sizes", "q4_k_m"), [(SMOL, 103_527_936), (GRANITE, 233_189_376)])
def test_a_decoder_spends_nearly_all_of_q4_k_ms_bytes_and_no_more(sizes, q4_k_m):
    own = sum(precision.bytes_of(*shape) for precision, shape in planned(sizes).values())
    in_a_file = sum(
        math.prod(shape) * GGUF_BITS[scheme.packing, bits, size] / 8
        for (bits, size, scheme, _), shape in planned(sizes, for_gguf=True).values()
    )
    assert 0.97 * q4_k_m < own <= q4_k_m
    assert 0.99 * q4_k_m < in_a_file <= q4_k_m


def test_small_layers_the_last_block_and_the_head_get_more_bits():
    bits = {name.removeprefix("model.layers."): p.bits for name, (p, _) in planned(GRANITE).items()}
    assert bits["14.mlp.up_proj"] == 4 < bits["14.self_attn.k_proj"]
    assert bits["27.mlp.up_proj"] == bits["14.self_attn.v_proj"] == bits["lm_head"] == 6


def test_layers_that_are_sharded_by_inputs_share_no_unit():
    for name, (precision, _) in planned(GRANITE).items():
        assert bool(precision.scheme.units) != name.endswith(("o_proj", "down_proj"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "roberta", "mixtral"])
def test_no_model_is_larger_than_with_uniform_bits(tiny, monkeypatch, family):
    before = uniform(stock := tiny(family), monkeypatch)
    model = inject_model(stock, quantize="int4")
    assert bytes_of(model) <= bytes_of(before)
    weights = [p for p in model.parameters() if isinstance(p, opdeck.nn.QuantizedWeight)]
    assert all(weight.packing.startswith("signed") for weight in weights)
    if family not in ("llama", "mixtral"):
        assert model.get_input_embeddings().weight.bits == 8


def test_a_model_of_no_library_keeps_its_free_offsets():
    stock = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 16))
    for layer, floats in zip(
        inject_model(copy.deepcopy(stock), quantize="int4"), stock, strict=True
    ):
        expected = opdeck.nn.QuantizedWeight.from_float(floats.weight, bits=4)
        assert torch.equal(layer.weight.packed, expected.packed)


def test_loading_and_adapters_change_no_choice(tiny, logits, tmp_path):
    peft = pytest.importorskip("peft")
    stock = tiny("llama", **DEEP)
    stock.save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"])
    adapted = inject_model(peft.get_peft_model(copy.deepcopy(stock), config), quantize="int4")
    expected = logits(inject_model(stock, quantize="int4"))
    assert torch.equal(logits(opdeck.load_model(tmp_path, quantize="int4")), expected)
    assert torch.equal(logits(adapted.unload()), expected)


def test_a_state_dict_with_uniform_bits_loads_as_it_was_stored(tiny, monkeypatch, logits):
    stored = uniform(tiny("llama", **DEEP), monkeypatch)
    model = inject_model(tiny("llama", **DEEP), quantize="int4")
    model.load_state_dict(stored.state_dict())
    assert [layer.mlp.down_proj.bits for layer in model.model.layers] == [4] * 4
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model), logits(stored))


def test_a_folder_with_no_layer_of_4_bits_is_still_int4(tiny, tmp_path):
    model = inject_model(tiny("llama", vocab_size=3000), quantize="int4")
    assert min(getattr(p, "bits", 8) for p in model.parameters()) > 4
    model.save_pretrained(tmp_path)
    opdeck.load_model(tmp_path, quantize="int4")
    with pytest.raises(ValueError, match="already quantized to int4"):
        opdeck.load_model(tmp_path, quantize="int8")


def test_the_benchmarks_divergence_is_from_the_float_model(tiny):
    stock, ids = tiny("llama", initializer_range=0.3), torch.randint(99, (1, 7))
    model = inject_model(copy.deepcopy(stock), quantize="int4")
    floats, codes = (
        torch.distributions.Categorical(logits=m(ids).logits[0]) for m in (stock, model)
    )
    expected = torch.distributions.kl_divergence(floats, codes).detach()
    actual = divergences({"int4": model}, stock, ids)["int4"]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
