"""Run by test_injection.py: DeepSpeed's kernel injection against the stock models."""

import copy
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import opdeck

opdeck.integrations.deepspeed.install()

import deepspeed  # noqa: E402

DEVICE = opdeck.get_accelerator().current_device_name()
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "gpt2": {},
    "bert": {"intermediate_size": 256},
    "llama": {"intermediate_size": 96, "rope_theta": 500.0},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 256},
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 64},
    "bloom": {},
}
OTHERS = {
    "distilbert": {"hidden_dim": 256},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 3},
}
SETTINGS = [
    *(("gpt2", {"activation_function": f}) for f in ("gelu", "relu")),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    *(("bert", {"hidden_act": f}) for f in ("gelu_new", "gelu_fast", "quick_gelu")),
    ("gpt2", {"n_inner": 512}),
    ("bert", {"intermediate_size": 96}),
    ("distilbert", {}),
    ("gpt_neo", {}),
    ("gptj", {"activation_function": "gelu"}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("gpt_neox", {"rotary_emb_base": 50}),
    ("opt", {"activation_function": "gelu"}),
    ("opt", {"activation_function": "gelu_new"}),
    *(("llama", {"hidden_act": f}) for f in ("gelu", "gelu_pytorch_tanh", "relu2")),
]
REFUSED = [
    ("bert", {"position_embedding_type": "relative_key"}),
    ("bert", {"is_decoder": True}),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ("gpt_neox", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama", {"attention_bias": True}),
    ("llama", {"num_key_value_heads": 2}),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"layer_norm_elementwise_affine": False}),
]


def stock_model(name, seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        name, **SIZES, **(MODELS | OTHERS)[name] | settings, pad_token_id=0, eos_token_id=2
    )
    auto = (
        transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM
    )
    stock = auto.from_config(config).eval()
    for parameter in stock.parameters():  # so that no bias is zero, and attention is not even
        parameter.add_(torch.randn_like(parameter) / 8)
    return stock


def injected(model, dtype=torch.float32, **options):
    return deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True, **options)


def pair(name, dtype=torch.float32, **settings):
    stock = stock_model(name, **settings)
    return stock, injected(copy.deepcopy(stock), dtype)


def on_device(inputs):
    return {key: value.to(DEVICE) for key, value in inputs.items()}


def check(name):
    stock, engine = pair(name, torch.float32)
    mask = torch.arange(7) >= torch.tensor([[0], [3], [1]])
    inputs = {"input_ids": torch.randint(3, 96, (3, 7)), "attention_mask": mask.long()}
    with torch.profiler.profile() as profile:
        logits = engine(**on_device(inputs)).logits.cpu()
    expected = stock(**inputs).logits
    assert_close(logits[mask], expected[mask], rtol=1e-4, atol=1e-4)
    states = [
        m(**i, output_hidden_states=True).hidden_states
        for m, i in ((engine, on_device(inputs)), (stock, inputs))
    ]
    for ours, theirs in zip(*states, strict=True):
        assert_close(ours.cpu()[mask], theirs[mask], rtol=1e-4, atol=1e-4)
    ran = {event.name for event in profile.events()}
    is_on_host = on_device(inputs)["input_ids"].is_cpu  # sim has no kernel, and keeps torch's own
    assert ("opdeck::bias_activation" in ran) == is_on_host
    attention = "opdeck::attention" if is_on_host else "opdeck::attention_on_device"
    assert name == "bloom" or attention in ran

    if name != "bert":
        options = {"max_new_tokens": 70, "min_new_tokens": 70, "do_sample": False}
        for prompt in (inputs, {key: value[:1, :1] for key, value in inputs.items()}):
            tokens = engine.generate(**on_device(prompt), **options)
            assert_close(tokens.cpu(), stock.generate(**prompt, **options))

    logits = pair(name, torch.bfloat16)[1](**on_device(inputs)).logits.cpu()
    own_error = (stock.bfloat16()(**inputs).logits - expected)[mask].abs().max()
    assert (logits - expected)[mask].abs().max() < 3 * own_error


def check_settings():
    tokens = torch.randint(3, 96, (2, 7))
    for name, settings in SETTINGS:
        stock, engine = pair(name, **settings)
        logits = engine(tokens.to(DEVICE)).logits.cpu()
        error = (logits - stock(tokens).logits).abs().max()
        assert error < 3e-5, (name, settings, error)
    for name, settings in REFUSED:
        model = stock_model(name, **settings)
        expected = model(tokens).logits
        with pytest.raises(ValueError, match=next(iter(settings))):
            injected(model)
        assert model.cpu()(tokens).logits.equal(expected)


def check_arguments():
    tokens, mask = torch.randint(3, 96, (2, 7)), torch.arange(7) < torch.tensor([[7], [4]])
    for name in ("distilbert", "bert", "gpt2", "opt"):
        stock, engine = pair(name)
        for dtype in (torch.bool, torch.long, torch.float32):
            logits = [m(tokens, attention_mask=mask.to(dtype)).logits for m in (engine, stock)]
            assert_close(logits[0][mask], logits[1][mask], rtol=1e-4, atol=1e-4)
        for ignored, value in (("head_mask", torch.eye(2, 4)), ("output_attentions", True)):
            with pytest.raises(ValueError, match=ignored):
                engine(tokens, **{ignored: value})


class Conversation:
    """Feeds a model its tokens piece by piece, and holds each result to the stock model's."""

    def __init__(self, stock, model):
        self.stock, self.model = stock, model
        self.tokens, self.past = torch.empty(2, 0, dtype=torch.long), None

    def go_on(self, count=1):
        new = torch.randint(3, 96, (2, count))
        self.tokens = torch.cat([self.tokens, new], 1)
        output = self.model(new.to(DEVICE), past_key_values=self.past, use_cache=True)
        self.past = output.past_key_values
        expected = self.stock(self.tokens).logits[:, -count:]
        assert_close(output.logits.cpu(), expected, rtol=1e-4, atol=1e-4)


def check_caches():
    prompt = torch.randint(3, 96, (1, 4)).to(DEVICE)
    for name in ("gpt2", "llama", "bloom"):
        stock, engine = pair(name)
        engine.destroy()  # DeepSpeed numbers the next model's layers from 0 again
        other_stock, other = pair(name, seed=1)
        talks = [
            Conversation(stock, engine.module),
            Conversation(stock, engine.module),
            Conversation(stock, copy.deepcopy(engine.module)),
            Conversation(other_stock, other),
        ]
        for count in (5, 1, 1, 3, 1):
            for talk in talks:
                talk.go_on(count)
            other.generate(prompt, max_new_tokens=2)
        branch = copy.copy(talks[0])
        for talk in (talks[0], branch, talks[0], branch, Conversation(stock, engine.module)):
            talk.go_on()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda talk: [talk.go_on() for _ in range(8)], talks[:2]))


def check_inference_mode_and_capture():
    talk = Conversation(*pair("gpt2"))
    with torch.inference_mode():
        talk.go_on(3)
    talk.go_on()
    accelerator = type(opdeck.get_accelerator())
    with mock.patch.object(accelerator, "is_current_stream_capturing", return_value=True):
        Conversation(talk.stock, talk.model).go_on(3)
        with pytest.raises(RuntimeError, match="cannot hold a decoding step"):
            copy.copy(talk).go_on()
    talk.go_on()


def check_layers_that_are_given_no_past():
    (stock, engine), (_, other) = pair("gpt2"), pair("gpt2", seed=1)
    block, layer, x = stock.transformer.h[0], engine.module.transformer.h[0], torch.randn(2, 5, 64)
    layer(x[:, :4].to(DEVICE))
    other.generate(torch.ones(1, 3, dtype=torch.long).to(DEVICE), max_new_tokens=2)
    last = x[:, 4:].to(DEVICE)
    assert_close(layer(last)[0].cpu(), block(x)[0][:, 4:], rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match="cannot fill a DynamicCache"):
        layer(last, layer_past=type("DynamicCache", (), {})())
    for reset in (engine.module.reset_cache, type(layer).reset_cache):
        reset()
        assert_close(layer(last)[0].cpu(), block(x[:, 4:])[0], rtol=1e-4, atol=1e-4)


def check_shared_prefill_and_beams():
    (stock, engine), (_, other) = pair("gpt2"), pair("gpt2", seed=1)
    talk, prompt = Conversation(stock, engine), torch.randint(3, 96, (1, 5))
    other(prompt.to(DEVICE))
    engine(prompt.to(DEVICE))
    halves = engine.module.transformer.h[0].workspace.repeat_kv_cache(1, 2)
    assert len(halves) == 4
    talk.tokens, talk.past = prompt.repeat(2, 1), (halves[:2], halves[2:])
    talk.go_on()
    options = {"num_beams": 3, "max_new_tokens": 8}
    tokens = engine.module.generate(prompt.to(DEVICE), **options)
    assert_close(tokens.cpu(), stock.generate(prompt, **options))


def check_hybrid_engine():
    stock = stock_model("opt", activation_function="gelu")
    model, prompt = copy.deepcopy(stock), torch.randint(3, 96, (2, 5))
    config = {"train_batch_size": 1, "hybrid_engine": {"enabled": True}}
    opdeck.init_distributed()
    os.environ["LOCAL_RANK"] = "0"
    engine, *_ = deepspeed.initialize(model=model, config=config)
    engine.eval()
    with torch.profiler.profile() as profile:
        talk = Conversation(stock, engine.module)
        talk.go_on(4), talk.go_on(), talk.go_on(2)
    assert "opdeck::attention" in {event.name for event in profile.events()}
    assert_close(engine.module(prompt).logits, stock(prompt).logits, rtol=0, atol=3e-5)


def check_two_ranks():
    deepspeed.init_distributed()
    mask = torch.arange(7) >= torch.tensor([[0], [3]])
    for name, shards in [("bloom", 1), *((name, 2) for name in MODELS | OTHERS)]:
        stock = stock_model(name)
        engine = injected(copy.deepcopy(stock), tensor_parallel={"tp_size": shards})
        inputs = {"input_ids": torch.randint(3, 96, (2, 7)), "attention_mask": mask.long()}
        logits = [model(**inputs).logits[mask] for model in (engine, stock)]
        assert_close(*logits, rtol=1e-4, atol=1e-4, msg=name)
        if "bert" not in name:
            assert_close(*(m.generate(**inputs, max_new_tokens=6) for m in (engine, stock)))
    torch.distributed.destroy_process_group()
    print("checked two ranks")


def check_one_rank():
    for name in MODELS:
        check(name)
        print("checked", name)
    check_layers_that_are_given_no_past()
    check_shared_prefill_and_beams()
    if DEVICE == "cpu":  # the simulated device is slow, and would show nothing more
        check_settings()
        check_arguments()
        check_caches()
        check_inference_mode_and_capture()
        check_hybrid_engine()


with torch.no_grad():
    if "--two-ranks" in sys.argv:
        check_two_ranks()
    else:
        check_one_rank()
