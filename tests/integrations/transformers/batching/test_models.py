"""Each kind of cache gives in a batch what `generate` gives, to the bit."""

import copy

import peft
import pytest
import torch
from architectures import SIZES, tiny_model
from batches import (
    IN_TURN,
    ON_GRAPHS,
    PAGED,
    alone,
    assert_as_generate,
    mixed_requests,
    request,
    scored,
    serve,
    small_batcher,
    tokens,
)
from decoding import CACHE
from support import native_only
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from opdeck import inject_model
from opdeck.integrations.transformers import LowPrecisionCache

kernels = native_only("paged_attention", "attention", "linear")


def int8(model):
    return inject_model(model, quantize="int8")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {}),  # a window of 4 beside a layer with none
        ("gemma2", {"attn_implementation": "eager"}),  # which caps its scores
        ("gpt_oss", {"sliding_window": 6}),  # sinks
        ("llama4", {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "moe_layers": []}),
        ("gpt2", {}),  # a table of positions
    ],
)
def test_kinds_of_attention(tiny, family, changes):
    assert_as_generate(int8(tiny(family, **changes)), mixed_requests())


def test_layers_that_share_their_keys():
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "head_dim", "global_head_dim")
    sizes += ("vocab_size_per_layer_input", "hidden_size_per_layer_input", "num_hidden_layers")
    config = Gemma4TextConfig(
        **{name: SIZES[name] for name in sizes},
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=6,
    )
    model = int8(Gemma4ForCausalLM(config).eval())
    assert len(small_batcher(model)._passes._layers) == 2
    assert_as_generate(model, mixed_requests())


@pytest.mark.parametrize("name", ["mamba2", "qwen3_next"])
def test_recurrent_state(name):
    assert_as_generate(int8(tiny_model(name)), mixed_requests())


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_a_low_precision_cache(tiny, kind):
    model, requests = int8(tiny("gemma3")), mixed_requests()
    wide = alone(model, requests[0])
    model.generation_config.kv_cache_dtype = kind
    results = serve(batcher := small_batcher(model), requests)
    assert batcher.path == ON_GRAPHS and scored(results[0]) != wide
    expected = [alone(model, r, **{CACHE: LowPrecisionCache(model.config, kind)}) for r in requests]
    assert list(map(scored, results)) == expected


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_longrope_switches_for_each_request_alone(tiny, family):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    switch = {"original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "factor": 4.0, **factors, **switch}
    model = int8(tiny(family, max_position_embeddings=64, rope_parameters=rope, **switch))
    shapes = [(12, 9), (2, 13), (20, 4), (16, 3), (3, 12)]
    requests = [request(tokens(length), new, length) for length, new in shapes]
    assert_as_generate(model, requests, path=PAGED, max_batch=24, page_tokens=32)


@pytest.mark.parametrize(("context", "path"), [(20, ON_GRAPHS), (40, f"{IN_TURN}past its last")])
def test_dynamic_rotary_scaling(tiny, context, path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = int8(tiny("llama", max_position_embeddings=20, rope_parameters=rope))
    requests = [request(tokens(length), context - 9, length) for length in (9, 2, 5)]
    assert_as_generate(model, requests, path=path, context=context)


def test_a_request_goes_on_past_the_models_last_position(tiny):
    model = int8(tiny("llama", max_position_embeddings=20))
    assert_as_generate(model, mixed_requests(), path=PAGED)


@pytest.mark.parametrize(
    ("name", "task", "reason", "batch"),
    [
        ("t5", "Seq2SeqLM", "it attends to an encoder's output", 3),
        ("bloom", "CausalLM", "its own code computes on the keys", 3),
        ("recurrent_gemma", "CausalLM", "", 1),  # its state is in its modules
    ],
)
def test_models_that_take_turns(name, task, reason, batch):
    model = int8(tiny_model(name, task))
    model.generation_config.decoder_start_token_id = 1
    assert_as_generate(model, mixed_requests()[2:], path=IN_TURN + reason)
    assert small_batcher(model).limits.max_batch == batch


def test_adapters_at_once_share_no_prefix(tiny):
    config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(int8(tiny("llama")), config, "poet")
    model.add_adapter("judge", copy.deepcopy(config))
    model.eval()
    names = ["poet", None, "judge"] * 2
    requests = [request(tokens(13), 11, adapter=name) for name in names]
    expected = {}
    for each in requests[:3]:
        model.set_adapter(each.adapter or "poet")
        with model.disable_adapter() if each.adapter is None else torch.no_grad():
            expected[each.adapter] = alone(model.get_base_model(), each)
    assert len(set(map(tuple, expected.values()))) == 3

    results = serve(batcher := small_batcher(model, max_batch=6), requests, 2)
    assert batcher.adapters == ("poet", "judge") and batcher.path == ON_GRAPHS
    assert [scored(updates) for updates in results] == [expected[name] for name in names]
    assert [updates[0].cached_tokens for updates in results] == [0, 0, 0, 12, 12, 12]


def test_guidance_calls_the_model_with_the_requests_adapter(tiny):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(int8(tiny("llama", initializer_range=0.2)), config).eval()
    guided = request(tokens(5), adapter=None, guidance_scale=4.0)
    with model.disable_adapter():
        expected = alone(model.get_base_model(), guided)
    (batcher := small_batcher(model)).warm_up()
    results = serve(batcher, [guided, request(tokens(5), adapter="default")])
    assert scored(results[0]) == expected


def test_what_cannot_be_served(tiny):
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, cause in (
        (tiny("llama"), "call inject_model first"),
        (inject_model(tiny("bert")), "does not generate text"),
        (inject_model(tiny("whisper")), "from token ids"),
        (peft.get_peft_model(inject_model(tiny("llama")), prompt_tuning), "peft's own generate"),
    ):
        with pytest.raises(ValueError, match=cause):
            small_batcher(model)
