"""`kv_cache_dtype`, against transformers' own loop on a full cache whose values are rounded."""

import copy
import json
import pickle

import pytest
import torch
import transformers as hf
from decoding import CACHE, GRAPH, IDS, assert_identical, generate
from support import native_only

from opdeck import inject_model, load_model
from opdeck.inject import execution_path
from opdeck.inject.methods import graphs_of
from opdeck.integrations.transformers import LowPrecisionCache
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.attention import AttentionBuilder, narrow

uses_native_kernels = native_only("attention", "linear")


class Rounding(hf.DynamicCache):
    def __init__(self, model, kind):
        super().__init__(config=model.config)
        self.kind = kind

    def update(self, keys, values, *args, **kwargs):
        return super().update(self.rounded(keys), self.rounded(values), *args, **kwargs)

    def rounded(self, x):
        stored = narrow.pack_heads(x) if self.kind == "int8" else x.to(getattr(torch, self.kind))
        return narrow.widen(stored, x.dtype)


@pytest.fixture
def quantized(tiny):
    def build(family, **changes):
        if family == "lfm2":
            sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2}
            heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "full_attn_idxs": [1]}
            model = hf.Lfm2ForCausalLM(hf.Lfm2Config(**sizes, **heads, intermediate_size=96)).eval()
        else:
            model = tiny(family, initializer_range=0.2, **changes)
        return inject_model(model, quantize="int8")

    return build


@pytest.fixture
def widenings(monkeypatch):
    """The shape of each tensor that was widened before attention, and not by its kernel."""
    shapes, widen = [], narrow.widen

    def noting(stored, dtype):
        shapes.append(stored.shape)
        return widen(stored, dtype)

    monkeypatch.setattr("opdeck.graphs.low_precision_kv._widened", noting)
    return shapes


def assert_as_rounded(model, kind, ids=IDS, **options):
    actual = generate(model, ids, kv_cache_dtype=kind, **options)
    assert execution_path(model) == GRAPH
    options[CACHE] = Rounding(model, kind)
    assert_identical(actual, generate(model, ids, stock_loop=True, **options))
    return actual


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "float16", {"num_beams": 3}),
        ("llama", "int8", {"ids": IDS[1:].repeat(1, 2), "prompt_lookup_num_tokens": 2}),
        ("gemma3", "int8", {"tokens": 30}),  # its window's tokens move to the front
        ("gpt_oss", "bfloat16", {}),  # sinks, and a mask that is added
        ("lfm2", "int8", {}),
    ],
)
def test_the_kernel_reads_it_on_graphs(quantized, widenings, family, kind, options):
    assert_as_rounded(quantized(family), kind, **options)
    assert not widenings
    assert all(has_kernel(AttentionBuilder, n, "cpu") for n in ("narrow_attention", "pack_heads"))


def test_a_model_that_computes_on_its_cache_gets_it_widened(quantized):
    assert_as_rounded(quantized("youtu"), "int8")


def test_it_is_smaller_and_leaves_the_default_alone(quantized):
    model, sizes = quantized("llama", head_dim=64), {}
    (graphs,) = graphs_of(model)
    before = generate(model, tokens=3)
    for kind in ("int8", None):
        graphs.clear()
        result = generate(model, kv_cache_dtype=kind)
        (held,) = graphs.cache(model)._idle
        sizes[kind] = result[CACHE].layers[0].keys.nbytes, held.nbytes
    assert [size / full for size, full in zip(*sizes.values(), strict=True)] == [72 / 256] * 2
    assert torch.equal(torch.stack(result.logits[:3]), torch.stack(before.logits))


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_does_not_matter_how_the_tokens_are_split(quantized, dtype):
    model, ids = quantized("gemma3").to(dtype), IDS[1:].repeat(1, 2)

    def logits(*counts):
        cache = {CACHE: LowPrecisionCache(model.config, torch.int8)}
        return torch.cat([model(part, **cache).logits for part in ids.split(counts, 1)], 1)

    assert torch.equal(logits(12), logits(5, 1, 1, 4, 1))
    assert not torch.equal(logits(12), model(ids).logits)


def test_a_cache_comes_back_and_goes_on(quantized):
    model, ids = quantized("mistral"), IDS[1:]
    model.generation_config.kv_cache_dtype = "int8"
    whole, cache = generate(model, ids, 24), hf.DynamicCache(config=model.config)
    first = generate(model, ids, **{CACHE: cache})
    assert first[CACHE] is cache and cache.layers[0].keys.dtype is torch.uint8
    pickled = pickle.dumps(cache)
    assert b"kv_cache.low_precision" not in pickled
    for twin, kind in ((pickle.loads(pickled), "int8"), (copy.deepcopy(cache), None)):
        rest = generate(model, first.sequences, kv_cache_dtype=kind, **{CACHE: twin})
        assert execution_path(model) == GRAPH
        assert torch.equal(torch.stack(rest.logits), torch.stack(whole.logits[12:]))


def test_an_assistant_keeps_its_own_setting(quantized):
    model, assistant = quantized("llama"), quantized("llama")
    model.generation_config.kv_cache_dtype = "float16"
    assistant.generation_config.kv_cache_dtype = "int8"
    assisted = generate(model, IDS[1:], 6, assistant_model=assistant)
    assert torch.equal(assisted.sequences, generate(model, IDS[1:], 6).sequences)


def test_what_cannot_be_honoured_is_refused(tiny):
    model = inject_model(tiny("llama"))
    filled = generate(model, tokens=1)[CACHE]
    for cause, options in {
        "cache_implementation": {"cache_implementation": "static"},
        "use_cache=False": {"use_cache": False},
        "already holds tokens": {CACHE: filled},
        "holds torch.float16": {CACHE: LowPrecisionCache(model.config, "float16")},
        "a StaticCache": {CACHE: hf.StaticCache(model.config, 32)},
        "one of float16, bfloat16, int8, not 'int4'": {"kv_cache_dtype": "int4"},
    }.items():
        with pytest.raises(ValueError, match=f"kv_cache_dtype .*{cause}"):
            generate(model, **{"kv_cache_dtype": "int8", **options})
    assert type(filled) is hf.DynamicCache
    for family, cause in (("t5", "cross-attention"), ("mamba2", "keeps no")):
        with pytest.raises(ValueError, match=cause):
            generate(inject_model(tiny(family)), kv_cache_dtype="int8")
    with pytest.raises(ValueError, match="cross-attention"):
        generate(inject_model(tiny("gpt2", add_cross_attention=True)), kv_cache_dtype="int8")
    with pytest.raises(ValueError, match=r"one of .* not ''"):
        generate(model, generation_config=hf.GenerationConfig(kv_cache_dtype=""))
    with pytest.raises(ValueError, match="continuous batching"):
        model.init_continuous_batching(hf.GenerationConfig(kv_cache_dtype="int8"))
    with pytest.raises(RuntimeError, match="no gradient"):
        model(IDS, **{CACHE: LowPrecisionCache(model.config, "int8")})


@pytest.mark.parametrize(
    "options",
    [{}, {"output_hidden_states": True}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}],
    ids=str,
)
def test_a_model_that_drops_the_cache_is_refused(tiny, options):
    class Forgetful(hf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs) | {CACHE: None}

    model = inject_model(Forgetful(tiny("llama").config).eval())
    with pytest.raises(ValueError, match="replaces its cache"):
        generate(model, IDS[1:], 3, kv_cache_dtype="int8", **options)


@pytest.mark.parametrize(("quantize", "kind"), [("int8", "float16"), (None, torch.float16)])
def test_a_saved_model_keeps_the_setting(tiny, tmp_path, quantize, kind):
    model = inject_model(tiny("llama"), quantize=quantize)
    model.generation_config.kv_cache_dtype = kind
    model.save_pretrained(tmp_path)
    opened = inject_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    for other in (opened, load_model(tmp_path)):
        assert generate(other, tokens=1)[CACHE].layers[0].keys.dtype is torch.float16


def test_load_model_reads_the_setting_from_an_edited_file(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    path = tmp_path / "generation_config.json"
    added = {"kv_cache_dtype": "int8", "_from_model_config": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | added))
    assert generate(load_model(tmp_path), tokens=1)[CACHE].layers[0].keys.dtype is torch.uint8
