"""`generate_batch` on an injected model, beside transformers' own and beside `generate`."""

import copy
import gc
import pickle
import weakref
from dataclasses import asdict
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from architectures import tiny_model
from batches import IN_TURN, ON_GRAPHS, PAGED, alone, request, tokens
from decoding import IS_OLDEST, counting_captures
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import RequestStatus

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.inject.batching.batcher import Batcher
from opdeck.inject.batching.passes import PagedPasses
from opdeck.integrations.transformers.batching import opening

PROMPTS = [tokens(9), tokens(2, 1), tokens(6) + tokens(5, 2)]
# transformers' own loop would otherwise take most of the free memory.
LITTLE = {"num_blocks": 8, "max_batch_tokens": 32}


@pytest.fixture
def model(tiny):
    return inject_model(tiny("llama", initializer_range=0.2), quantize="int8")


def texts(outputs):
    return [output.generated_tokens for output in outputs.values()]


def by_generate(model, new=5, prompts=PROMPTS, **settings):
    batches = (torch.tensor([prompt]) for prompt in prompts)
    return [
        model.generate(input_ids=ids, max_new_tokens=new, **settings)[0, ids.shape[1] :].tolist()
        for ids in batches
    ]


def batchers_of(call):
    with mock.patch.object(Batcher, "step", autospec=True, side_effect=Batcher.step) as step:
        call()
    return step.call_args.args[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 6},  # it does not take the model's end token
        {"eos_token_id": list(range(0, 99, 5))},
        {"max_new_tokens": 3, "do_sample": True, "top_k": 1, "num_return_sequences": 3},
    ],
)
def test_it_returns_what_transformers_own_does(tiny, capsys, settings):
    stock = tiny("llama", initializer_range=0.2, eos_token_id=list(range(50)))
    ours, results = inject_model(copy.deepcopy(stock)), []
    for each in (stock, ours):
        batching = ContinuousBatchingConfig(return_logprobs=True, **LITTLE)
        outputs = each.generate_batch(PROMPTS, GenerationConfig(**settings), batching, True, True)
        count = len(PROMPTS) * settings.get("num_return_sequences", 1)
        assert f"{count}/{count}" in capsys.readouterr().err
        results.append(outputs)
    assert execution_path(ours).startswith(PAGED)
    if not IS_OLDEST:  # which drops a prompt's other sequences
        assert list(results[0]) == list(results[1])
    for key, expected in results[0].items():
        theirs, own = asdict(expected), asdict(results[1][key])
        assert own.pop("logprobs") == pytest.approx(theirs.pop("logprobs"), abs=1e-4)
        (start, end), stamps = own.pop("lifespan"), own.pop("timestamps")
        times = [own.pop("created_time"), start, *stamps, end]
        assert times == sorted(times) and len(stamps) == len(own["generated_tokens"])
        assert own == {name: theirs[name] for name in own}


def test_sampling_is_generates_for_seeds_that_come_from_one(model):
    settings = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.5}
    config = GenerationConfig(max_new_tokens=5, num_return_sequences=2, **settings)
    batching = ContinuousBatchingConfig(seed=7, return_logprobs=True)
    outputs = model.generate_batch(PROMPTS, config, batching)
    torch.manual_seed(7)
    seeds = [int(torch.randint(2**62, ())) for _ in outputs]
    for seed, output in zip(seeds, outputs.values(), strict=True):
        torch.manual_seed(seed)
        expected = model.generate(
            torch.tensor([output.prompt_ids]),
            **settings | {"max_new_tokens": 5, "top_k": None, "eos_token_id": None},
            return_dict_in_generate=True,
            output_scores=True,
        )
        new = expected.sequences[0, -5:].tolist()
        logprobs = torch.cat(expected.scores).log_softmax(-1)[range(5), new].tolist()
        assert (output.generated_tokens, output.logprobs) == (new, logprobs)
    torch.manual_seed(7)
    assert texts(model.generate_batch(PROMPTS, config)) == texts(outputs)


def test_keywords_are_settings_too(model):
    settings = {"no_repeat_ngram_size": 1, "kv_cache_dtype": "int8"}
    batcher = batchers_of(lambda: model.generate_batch(PROMPTS, max_new_tokens=1, **settings))
    assert batcher._served.cache_dtype is torch.int8
    outputs = model.generate_batch(PROMPTS, max_new_tokens=20, **settings)
    assert texts(outputs) == by_generate(model, 20, **settings) != by_generate(model, 20)
    assert outputs["req_0"].timestamps is None and outputs["req_0"].logprobs == []
    with pytest.raises(ValueError, match="temperature"):
        model.generate_batch(PROMPTS, do_sample=True, temperature=-1.0)


def test_other_forms_of_the_arguments(model):
    expected, config = by_generate(model, 3), GenerationConfig(max_new_tokens=3)
    assert texts(model.generate_batch(PROMPTS, config, max_new_tokens=None)) == expected
    assert texts(model.generate_batch(PROMPTS, max_new_tokens=np.int64(3))) == expected
    padded, mask = [[0, *p] for p in PROMPTS], [[0] + [1] * len(p) for p in PROMPTS]
    assert texts(model.generate_batch(padded, config, attention_mask=mask)) == expected
    for inputs in (PROMPTS[0], ["A river"], {"input_ids": PROMPTS}):
        with pytest.raises(TypeError, match="a list of token ids for each prompt"):
            model.generate_batch(inputs, config)
    with pytest.raises(TypeError, match="must be a ContinuousBatchingConfig"):
        model.generate_batch(PROMPTS, config, {"return_logprobs": True})
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.generate_batch(PROMPTS, max_new_tokens=0)


@pytest.mark.filterwarnings("error:Unfeasible length")
def test_the_models_own_settings_do_not_disturb_the_trial(model):
    expected = by_generate(model, 3)
    vars(model.generation_config).update(stop_strings=["."], token_healing=True, min_length=56)
    assert texts(model.generate_batch(PROMPTS, GenerationConfig(max_new_tokens=3))) == expected


def test_calls_for_one_token_share_a_trial(model):
    with mock.patch.object(opening, "examine", wraps=opening.examine) as examine:
        outputs = [texts(model.generate_batch(PROMPTS, max_new_tokens=1)) for _ in range(2)]
    assert outputs == [by_generate(model, 1)] * 2 and examine.call_count == 1


def test_with_no_length_it_fills_the_context(tiny):
    model = inject_model(tiny("gpt2", n_positions=16))
    outputs = model.generate_batch(PROMPTS, GenerationConfig())
    assert [len(text) for text in texts(outputs)] == [16 - len(prompt) for prompt in PROMPTS]


def test_a_bad_prompt_fails_alone(model):
    with pytest.warns(UserWarning, match="2 of 3 requests failed.*req_0: the prompt is empty"):
        outputs = model.generate_batch([[], torch.tensor(PROMPTS[0]), [999]], max_new_tokens=5)
    failed, finished = RequestStatus.FAILED, RequestStatus.FINISHED
    assert [output.status for output in outputs.values()] == [failed, finished, failed]
    assert texts(outputs) == [[], by_generate(model)[0], []]


@pytest.mark.parametrize(
    "mask", [[[1, 1]], [[1, 1], [1]], [1, 1], torch.ones(2, 3), torch.zeros(2, 2, 1)]
)
def test_a_mask_must_fit_the_prompts(model, mask):
    with pytest.raises(ValueError, match="attention_mask must have one value for each token"):
        model.generate_batch([[1, 2], [3, 4]], attention_mask=mask, max_new_tokens=1)


@pytest.mark.parametrize("prompt", [None, 1, "text"])
def test_a_prompt_must_be_a_list_of_ids(model, prompt):
    with pytest.raises(TypeError, match="a list of token ids for each prompt"):
        model.generate_batch([prompt], max_new_tokens=1)


def test_a_request_fails_only_once_it_has_filled_the_cache(model):
    batching = ContinuousBatchingConfig(block_size=4, num_blocks=4)
    settings = {"max_new_tokens": 99, "eos_token_id": by_generate(model)[0][2]}
    with pytest.warns(UserWarning, match="req_1: the cache was full after 2 new tokens"):
        outputs = model.generate_batch([PROMPTS[0], tokens(14, 5)], None, batching, **settings)
    assert outputs["req_0"].error is None and texts(outputs)[0] == by_generate(model)[0][:3]


def test_the_limits_follow_its_configuration(model):
    def run(**fields):
        batching = ContinuousBatchingConfig(**fields)
        return batchers_of(lambda: model.generate_batch([tokens(9)] * 3, None, batching, **new))

    new, sizes = {"max_new_tokens": 1}, {"block_size": 4, "num_blocks": 20, "max_batch_tokens": 5}
    limits = run(**sizes, max_requests_per_batch=2, use_async_batching=True).limits
    assert tuple(vars(limits).values()) == (2, 80, 80, 5, 4)
    assert run(**sizes).load().tokens_cached == 12
    assert run(**sizes, allow_block_sharing=False).load().tokens_cached == 3 * 12
    assert run(max_memory_percent=1e-12).limits.cache_tokens == 64 < run().limits.cache_tokens


@pytest.mark.parametrize(
    ("reason", "keywords"),
    [
        (
            "scheduler_type",
            {
                "continuous_batching_config": ContinuousBatchingConfig(
                    scheduler_type="prefill_first"
                )
            },
        ),
        (
            "default_compile_level",
            {"continuous_batching_config": ContinuousBatchingConfig(default_compile_level=1)},
        ),
        ("persistent_manager", {"persistent_manager": True}),
        ("num_beams", {"generation_config": GenerationConfig(num_beams=2)}),
        ("stop_strings", {"stop_strings": ["."]}),
        ("slice_inputs", {"slice_inputs": True}),
    ],
)
def test_what_only_transformers_has_goes_to_its_loop(model, reason, keywords):
    with mock.patch.object(type(model), "continuous_batching_context_manager") as manager:
        manager.side_effect = LookupError
        with pytest.raises(LookupError):
            model.generate_batch(PROMPTS, **keywords)
    assert execution_path(model) == f"transformers' loop, for {reason}"
    with pytest.raises(ValueError, match=f"kv_cache_dtype cannot be used with {reason}"):
        model.generate_batch(PROMPTS, **keywords, kv_cache_dtype="int8")


def test_transformers_manager_still_works(model):
    expected = by_generate(model)
    config = GenerationConfig(max_new_tokens=5, eos_token_id=2)
    batching = ContinuousBatchingConfig(**LITTLE)
    with model.continuous_batching_context_manager(config, True, 5, batching) as manager:
        manager.add_request(PROMPTS[0])
        assert manager.get_result(timeout=60).generated_tokens == expected[0]
    assert execution_path(model) == "transformers' loop, for its manager of continuous batching"
    assert texts(model.generate_batch(PROMPTS, max_new_tokens=5)) == expected
    assert execution_path(model) == ON_GRAPHS


def test_generate_with_a_paged_cache(model):
    ids = torch.tensor([[0, 0, *tokens(3)], tokens(5, 1)])
    settings = {"attention_mask": ids != 0, "max_new_tokens": 5, "kv_cache_dtype": "int8"}
    actual = model.generate(input_ids=ids, cache_implementation="paged", **settings)
    assert execution_path(model) == ON_GRAPHS
    assert torch.equal(actual, model.generate(ids, **settings)[None])


def test_a_later_call_finds_the_graphs_unless_the_model_has_changed(model):
    def captures(prompts=PROMPTS, new=5):
        with counting_captures() as made:
            outputs = model.generate_batch(prompts, max_new_tokens=new)
        assert texts(outputs) == by_generate(model, new, prompts)
        return made.call_count

    assert captures() == 1
    assert captures([tokens(30, 3), tokens(1), tokens(9)], 4) == 0
    model.model.norm.weight.data.neg_()  # a graph reads this, but a cached prefix would not
    model.model.layers[0].input_layernorm.weight.data.neg_()
    assert captures() == 0
    model.model.layers[0].self_attn.scaling = 3.0
    assert captures() == 1

    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(m)):
        model.generate_batch([[5]], max_new_tokens=5)
    assert ON_GRAPHS not in execution_path(model) and calls.count(model) >= 5


def test_a_call_in_inference_mode_leaves_graphs_that_work_outside_it():
    model = inject_model(tiny_model("minimax"), quantize="int8")
    with torch.inference_mode():
        first = model.generate_batch(PROMPTS, max_new_tokens=3)
    assert texts(model.generate_batch(PROMPTS, max_new_tokens=3)) == texts(first)


def test_the_active_adapter_counts(model):
    base = by_generate(model)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval()
    assert texts(tuned.generate_batch(PROMPTS, max_new_tokens=5)) == by_generate(tuned) != base
    with tuned.disable_adapter():
        assert texts(tuned.generate_batch(PROMPTS, max_new_tokens=5)) == base
        assert execution_path(tuned) == ON_GRAPHS


def test_an_encoder_decoder_takes_turns(tiny):
    model = inject_model(tiny("t5", decoder_start_token_id=0), quantize="int8")
    encoded = []
    with model.encoder.register_forward_hook(lambda *call: encoded.append(call[2][0].shape[1])):
        outputs = model.generate_batch(PROMPTS, GenerationConfig(max_new_tokens=4))
    assert [encoded.count(len(prompt)) for prompt in PROMPTS] == [1, 1, 1]
    assert execution_path(model).startswith(IN_TURN)
    greedy = (request(prompt, 4, do_sample=False, min_new_tokens=0) for prompt in PROMPTS)
    assert texts(outputs) == [[token for token, _ in alone(model, each)] for each in greedy]


def test_a_pickle_batches_too(model):
    model.generate_batch(PROMPTS, max_new_tokens=2)
    twin = pickle.loads(pickle.dumps(model))
    outputs = twin.generate_batch(PROMPTS, max_new_tokens=5)
    assert execution_path(twin) == ON_GRAPHS and texts(outputs) == by_generate(model)


def test_deleting_the_model_frees_its_weights_and_pages_at_once():
    model = inject_model(tiny_model("lfm2_moe", num_dense_layers=4), quantize="int8")
    gc.collect(), gc.disable()
    try:
        model.generate_batch([tokens(70), [5]], max_new_tokens=3)
        (kept,) = model.generate.graphs._cache._idle
        assert isinstance(kept.passes, PagedPasses)
        held = [weakref.ref(t) for t in (*model.parameters(), *kept.passes._tensors)]
        del model, kept
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()
