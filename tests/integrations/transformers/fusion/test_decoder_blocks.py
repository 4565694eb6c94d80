"""The fused layers must give what the same quantized model gives without them."""

import copy
import functools
import pkgutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import native_only, operators
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama.modeling_llama import eager_attention_forward as llama_attention

from opdeck import inject_model
from opdeck.integrations.transformers.fusion import verification

uses_native_kernels = native_only("activation", "attention", "linear", "norm", "rotary")
FUSED = {"quantized_linears", "split_rotary", "attention", "gated_silu", "add_norm"}
IDS = torch.tensor([[0, 0, 0, 11, 12, 13], [21, 22, 23, 24, 25, 26]])


def pair(model, **options):
    fused = inject_model(model, quantize="int8", **options)
    plain = copy.deepcopy(fused)
    for module in plain.modules():
        vars(module).pop("forward", None)
    return fused, plain


def generate(model, ids=IDS, **options):
    return model.generate(
        ids,
        attention_mask=ids != 0,
        min_new_tokens=5,
        max_new_tokens=5,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_same(actual, expected):
    # A last-bit difference can move one activation code, which is 1/127 of its block's largest.
    assert_close(actual, expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("ids", [IDS, IDS[1:], IDS[1:, :1]], ids=["padded", "single", "one token"])
def test_generation(tiny, family, ids):
    fused, plain = pair(tiny(family))
    assert operators(lambda: generate(fused, ids)) >= FUSED
    assert not operators(lambda: generate(plain, ids)) & FUSED - {"attention"}
    assert_same(generate(fused, ids).logits, generate(plain, ids).logits)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_decode(tiny, options):
    ids = IDS[1:].repeat(1, 2)
    assert_same(*(generate(model, ids, **options).logits for model in pair(tiny("llama"))))


@pytest.mark.parametrize("exclude", [(), "up_proj", "down_proj"])
@torch.no_grad()
def test_many_rows_go_through_in_pieces(tiny, exclude):
    ids = torch.randint(99, (3, 100 * torch.get_num_threads() + 1))
    assert_same(*(model(ids).logits for model in pair(tiny("llama"), exclude=exclude)))


def test_padding_does_not_change_a_sequence(tiny):
    fused, _ = pair(tiny("llama"))
    assert_same(
        torch.stack(generate(fused).logits)[:, :1], torch.stack(generate(fused, IDS[:1, 3:]).logits)
    )


@torch.no_grad()
def test_attentions_and_hidden_states_are_still_given(tiny):
    models = pair(tiny("llama", attn_implementation="eager"))
    fused, plain = (m(IDS, output_attentions=True, output_hidden_states=True) for m in models)
    assert len(fused.attentions) == 2
    assert_same((fused.attentions, fused.hidden_states), (plain.attentions, plain.hidden_states))


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.act_fn", "post_attention_layernorm"])
def test_a_hook_on_a_bypassed_module_still_runs(tiny, logits, name):
    models = pair(tiny("llama"))
    before = logits(models[0])
    for model in models:
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda m, x, y: y * 30)
    assert_same(*map(logits, models))
    assert (logits(models[0]) - before).abs().max() > 0.03


@pytest.mark.parametrize("options", [{"exclude": "v_proj"}, {"exclude": "gate_proj"}], ids=str)
def test_partly_quantized_layers(tiny, logits, options):
    assert_same(*map(logits, pair(tiny("llama", hidden_act="gelu"), **options)))


def test_gradients_and_compile_take_the_layers_own_code(tiny):
    fused, plain = pair(tiny("llama", num_hidden_layers=1))
    for model in (fused, plain):
        model(IDS, labels=IDS).loss.backward()
    assert_close(*(m.model.layers[0].input_layernorm.weight.grad for m in (fused, plain)))
    with torch.no_grad():
        compiled = torch.compile(fused, fullgraph=True, backend="eager")
        assert_close(compiled(IDS, use_cache=False).logits, plain(IDS).logits)


def scaled(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs) * 1.001


def capped(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs).clamp(-20, 20)


def attention_capped(forward):
    return lambda *args, **kwargs: (forward(*args, **kwargs)[0].clamp(-20, 20), None)


def without_mask(forward):
    return lambda *args, **kwargs: forward(*args, **{**kwargs, "attention_mask": None})


def swapped_angles(function):
    return lambda q, k, cos, sin: function(q, k, sin, cos)


each_patch = pytest.mark.parametrize(
    ("path", "change", "block"),
    [
        ("LlamaMLP.forward", scaled, "mlp"),
        ("LlamaMLP.forward", capped, "mlp"),
        ("LlamaAttention.forward", attention_capped, "self_attn"),
        ("LlamaAttention.forward", without_mask, "self_attn"),
        ("apply_rotary_pos_emb", swapped_angles, "self_attn"),
        ("LlamaDecoderLayer.forward", scaled, ""),
        ("LlamaDecoderLayer.forward", without_mask, ""),
    ],
)


def patch(monkeypatch, path, change):
    path = f"transformers.models.llama.modeling_llama.{path}"
    original = pkgutil.resolve_name(path)
    monkeypatch.setattr(path, functools.wraps(original)(change(original)))


@each_patch
@torch.no_grad()
def test_a_patch_after_injection_is_obeyed_until_it_is_undone(
    tiny, monkeypatch, path, change, block
):
    (fused, plain), calls = pair(tiny("llama")), []

    def counted(function):
        changed = change(function)
        return lambda *args, **kwargs: calls.append(1) or changed(*args, **kwargs)

    assert operators(lambda: fused(IDS)) >= FUSED
    patch(monkeypatch, path, counted)
    actual = fused(IDS, attention_mask=IDS != 0).logits
    assert len(calls) == 2  # once for each layer
    assert_same(actual, plain(IDS, attention_mask=IDS != 0).logits)
    monkeypatch.undo()
    assert operators(lambda: fused(IDS)) >= FUSED


@torch.no_grad()
def test_a_norm_obeys_its_stock_class_and_attributes(tiny, monkeypatch):
    stock = tiny("llama")
    model = inject_model(copy.deepcopy(stock))
    for each in (stock, model):
        each.model.norm.variance_epsilon = 0.5
    assert_close(model(IDS).logits, stock(IDS).logits)
    patch(monkeypatch, "LlamaRMSNorm.forward", lambda _: lambda norm, x: norm.weight * x.tanh())
    assert_close(model(IDS).logits, stock(IDS).logits)


@pytest.mark.filterwarnings("ignore:.*stay in float")
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_patched_call_of_the_linear_layers_is_obeyed(tiny, logits, monkeypatch, family):
    fused, plain = pair(tiny(family))
    logits(fused)
    monkeypatch.setattr(torch.nn.Linear, "__call__", lambda layer, x: -layer.forward(x))
    assert_same(logits(fused), logits(plain))


class Negating(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return -result if function in (F.silu, F.scaled_dot_product_attention) else result


# None of these is foreign code that a trace would meet.
REPLACEMENTS = {
    "a function mode": ("llama", Negating),
    "another activation": ("llama", lambda: mock.patch.object(F, "silu", torch.tanh)),
    "attention with no mask of its own": (
        "llama",
        lambda: mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=llama_attention),
    ),
    "attention with no cap": (
        "gemma2",
        lambda: mock.patch.object(modeling_gemma2, "eager_attention_forward", llama_attention),
    ),
}


@pytest.mark.parametrize("name", REPLACEMENTS)
@torch.no_grad()
def test_a_function_that_is_replaced_by_other_means(tiny, name):
    family, replacing = REPLACEMENTS[name]
    eager = {"attn_implementation": "eager"} if family == "gemma2" else {}  # not so in 5.17
    fused, plain = pair(tiny(family, initializer_range=0.2, attn_logit_softcapping=0.5, **eager))
    for layer in plain.model.layers:
        layer.self_attn.config = plain.config
    before = fused(IDS).logits
    with replacing():
        actual, expected = fused(IDS).logits, plain(IDS).logits
    assert (actual - expected).norm() < 0.05 * (before - expected).norm()
    assert "attention" in operators(lambda: fused(IDS))


def test_attention_survives_a_restored_registry(tiny, logits):
    model = inject_model(tiny("gpt2"))
    before = logits(model)
    del ALL_ATTENTION_FUNCTIONS._global_mapping["opdeck"]
    assert torch.equal(logits(model), before)


@each_patch
def test_a_block_that_computes_something_else_is_left(tiny, monkeypatch, path, change, block):
    patch(monkeypatch, path, change)
    layer = inject_model(tiny("llama"), quantize="int8").model.layers[0]
    left = [n for n in ("", "self_attn", "mlp") if "forward" not in vars(layer.get_submodule(n))]
    assert left == [block]


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_blocks_that_are_alike_are_checked_once(tiny, logits, family):
    with mock.patch.object(verification, "Verdict", wraps=verification.Verdict) as checks:
        model = inject_model(tiny(family, num_hidden_layers=4), quantize="int8")
        logits(model), logits(model)
    assert checks.call_count == {"llama": 3, "bert": 1}[family]


def test_the_check_calls_no_hook_and_draws_no_random_number(tiny):
    model, calls = tiny("llama"), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    inject_model(model, quantize="int8")
    assert not calls and torch.equal(torch.get_rng_state(), state)
    assert "forward" in vars(model.model.layers[0])
