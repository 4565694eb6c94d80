"""A fused block gives the very bits of its own code, for any shape, or steps aside."""

import copy
import functools
import gc
import pkgutil
import weakref
from types import FunctionType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module
from models import without_fused_blocks
from support import native_only, operators
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.llama.modeling_llama import eager_attention_forward as llama_attention

from opdeck import inject_model
from opdeck.inject.batch_invariant.forward import BatchInvariantForward
from opdeck.integrations.transformers.fusion import fused_block

uses_native_kernels = native_only("activation", "attention", "linear", "norm", "rotary")
FUSED = {"quantized_linears", "rotate_pairs", "attention", "gated_activation", "add_norm"}
IDS = torch.tensor([[0, 0, 0, 11, 12, 13], [21, 22, 23, 24, 25, 26]])


def pair(model, **options):
    fused = inject_model(model, quantize="int8", **options)
    return fused, without_fused_blocks(fused)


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
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "dtype", "expected"),
    [
        ("llama", torch.float32, FUSED),
        ("qwen2", torch.bfloat16, FUSED),
        ("gemma3", torch.float16, FUSED),
        ("cohere", torch.float32, FUSED - {"add_norm"}),
        ("phi3", torch.float32, FUSED - {"quantized_linears"}),
        ("gpt_oss", torch.float32, {"quantized_linears", "rotate_pairs"}),
        ("gpt_neox", torch.float32, {"rotate_pairs", "attention"}),
    ],
)
def test_generation(tiny, family, dtype, expected):
    fused, plain = pair(tiny(family).to(dtype))
    for ids in (IDS, IDS[1:, :1]):
        assert_same(generate(fused, ids).logits, generate(plain, ids).logits)
    with torch.no_grad():
        assert operators(lambda: fused(IDS)) & FUSED == expected
        assert operators(lambda: plain(IDS)) & FUSED == expected & {"attention"}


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
    fused, plain = pair(tiny("llama", num_hidden_layers=1), exclude=exclude)
    assert_same(fused(ids).logits, plain(ids).logits)
    with torch.profiler.profile() as profile:
        fused(ids)
    gates = sum(event.name == "opdeck::gated_activation" for event in profile.events())
    assert gates == {(): 2, "up_proj": 0, "down_proj": 1}[exclude]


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


@torch.no_grad()
def test_layers_are_fused_again_after_their_outputs_were_collected(tiny):
    fused, _ = pair(tiny("llama", attn_implementation="eager"))
    assert "add_norm" in operators(lambda: fused(IDS, output_hidden_states=True))
    assert "add_norm" not in operators(lambda: fused(IDS, output_attentions=True))
    assert "add_norm" in operators(lambda: fused(IDS))


@pytest.mark.parametrize(
    "name", ["self_attn.k_proj", "self_attn.o_proj", "mlp.act_fn", "post_attention_layernorm"]
)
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


def patch(monkeypatch, path, change):
    path = f"transformers.models.llama.modeling_llama.{path}"
    original = pkgutil.resolve_name(path)
    monkeypatch.setattr(path, functools.wraps(original)(change(original)))


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("LlamaMLP.forward", scaled),
        ("LlamaMLP.forward", capped),
        ("LlamaAttention.forward", attention_capped),
        ("LlamaAttention.forward", without_mask),
        ("apply_rotary_pos_emb", swapped_angles),
        ("LlamaDecoderLayer.forward", scaled),
        ("LlamaDecoderLayer.forward", without_mask),
    ],
)
@torch.no_grad()
def test_a_patch_after_injection_is_obeyed_until_it_is_undone(tiny, monkeypatch, path, change):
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
    assert operators(lambda: fused(IDS, attention_mask=IDS != 0)) >= FUSED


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


# None of these is user code that a trace would meet.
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


def as_the_librarys(monkeypatch, change):
    """Gives each feed-forward block code that a later release of transformers might have."""

    def forward(self, x):
        return self.down_proj(change(self, self.act_fn(self.gate_proj(x)) * self.up_proj(x)))

    namespace = {**globals(), "__name__": "transformers.models.made_up"}
    change = FunctionType(change.__code__, namespace)
    forward = FunctionType(forward.__code__, namespace, closure=forward.__closure__)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)


UNTRACEABLE = {
    "a branch on the length": lambda mlp, x: -x if x.shape[1] > 20 else x,
    "a branch on the batch": lambda mlp, x: -x if len(x) == 7 else x,
    "a branch on the count": lambda mlp, x: -x if x.numel() > 9000 else x,
    "a loop": lambda mlp, x: x * len(range(0, x.size(1), 20)),
    "a size as a number": lambda mlp, x: x * x.shape[1],
    "a long slice": lambda mlp, x: x.add_(x[:, :20] * 0 if x.dim() else 0),
    "a split": lambda mlp, x: torch.cat(x.split(20, 1)[::-1], 1),
    "a sum over tokens": lambda mlp, x: x.cumsum(1),
    "a branch on values": lambda mlp, x: -x if x.abs().max() > 1e3 else x,
    "a list of values": lambda mlp, x: x * mlp.scale.tolist()[0],
    "a counter": lambda mlp, x: x * (vars(mlp).update(calls=mlp.calls + 1) or mlp.calls),
    "a write to a buffer": lambda mlp, x: x * mlp.scale.add_(1),
    "a random number": lambda mlp, x: x + 0 * torch.rand_like(x),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
@torch.no_grad()
def test_code_that_no_program_could_repeat_runs_itself(tiny, monkeypatch, name):
    as_the_librarys(monkeypatch, UNTRACEABLE[name])
    stock = tiny("llama", num_hidden_layers=1)
    mlp = stock.model.layers[0].mlp
    mlp.calls, mlp.scale = 0, torch.nn.Buffer(torch.ones(1))
    fused, plain = pair(stock)
    ids = torch.randint(99, (7, 19 if name == "a long slice" else 30))
    state = torch.get_rng_state()
    actual = []
    ran = operators(lambda: actual.append(fused(ids).logits))
    drawn = torch.get_rng_state()
    torch.set_rng_state(state)
    assert_same(actual[0], plain(ids).logits)
    assert torch.equal(drawn, torch.get_rng_state())
    assert "rotate_pairs" in ran and "gated_activation" not in ran


@torch.no_grad()
def test_a_branch_on_the_length_under_the_batch_invariant_mode(tiny, monkeypatch):
    as_the_librarys(monkeypatch, UNTRACEABLE["a branch on the length"])
    fused, plain = pair(tiny("llama", num_hidden_layers=1))
    BatchInvariantForward(fused.model.layers[0].mlp).install()
    ids = torch.randint(99, (2, 30))
    assert_same(fused(ids).logits, plain(ids).logits)


@torch.no_grad()
def test_code_of_any_form_is_fused_and_follows_its_settings(tiny, monkeypatch):
    def change(mlp, x):
        heads = x.view(*x.shape[:2], 4, -1).transpose(1, 2).tanh().mul_(mlp.config.pretraining_tp)
        first, second = heads.transpose(1, 2).flatten(2).split(x.shape[-1] // 2, 2)
        return torch.cat([second * mlp.scale[1:], first], -1)

    as_the_librarys(monkeypatch, change)
    stock = tiny("llama")
    for layer in stock.model.layers:
        layer.mlp.scale = torch.nn.Buffer(torch.randn(49))
    models = pair(stock)
    for edit in (
        lambda model: None,
        lambda model: setattr(model.config, "pretraining_tp", 3),
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
        lambda model: setattr(model.model.layers[1].mlp, "scale", torch.full((49,), 2.0)),
        lambda model: model.set_attn_implementation("eager"),
        lambda model: model.bfloat16(),
    ):
        for model in models:
            edit(model)
        for ids in (IDS, IDS[1:, :1]):
            assert_same(*(model(ids).logits for model in models))
        assert operators(lambda: models[0](IDS)) >= FUSED


@pytest.mark.parametrize(("family", "programs"), [("llama", 1), ("gemma3", 2), ("bert", 1)])
def test_layers_that_are_alike_share_a_program_for_all_shapes(tiny, family, programs):
    options = {"layer_types": ["sliding_attention", "full_attention"] * 2} if programs > 1 else {}
    model = inject_model(tiny(family, num_hidden_layers=4, **options), quantize="int8")
    spy = mock.patch.object(fused_block, "BlockProgram", wraps=fused_block.BlockProgram)
    with spy as built, mock.patch.dict(fused_block._programs, clear=True), torch.no_grad():
        for shape in ((1, 5), (2, 9), (3, 40)):
            model(torch.ones(shape, dtype=torch.long))
    assert built.call_count == programs


def test_layers_whose_methods_are_other_objects_share_no_program(tiny, logits):
    models = pair(tiny("llama"))
    for model in models:
        for layer, slope in zip(model.model.layers, (0.1, 0.9), strict=True):
            layer.mlp.act_fn.forward = torch.nn.LeakyReLU(slope).forward
    assert_same(*map(logits, models))


@pytest.mark.parametrize("name", ["input_layernorm", "mlp.up_proj"])
def test_a_part_that_accelerate_has_wrapped(tiny, logits, name):
    class Negating(ModelHook):
        def post_forward(self, module, output):
            return -output

    models = pair(tiny("llama", num_hidden_layers=1))
    for model in models:
        add_hook_to_module(model.model.layers[0].get_submodule(name), Negating())
    assert_same(*map(logits, models))


@torch.no_grad()
def test_a_layer_that_changes_at_each_call_is_not_traced_at_each(tiny):
    model = inject_model(tiny("llama", num_hidden_layers=1), quantize="int8")
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 2, model.config.hidden_size)
    hook = mlp.register_forward_hook(lambda module, _, y: setattr(module, "kept", y))
    with mock.patch.object(fused_block, "BlockProgram", wraps=fused_block.BlockProgram) as built:
        results = [mlp(x) for _ in range(20)]
    assert built.call_count <= 3
    assert_same(results[-1], results[0])
    hook.remove()
    for _ in range(100):
        mlp(x)
    assert "gated_activation" in operators(lambda: mlp(x))


def test_the_trials_call_no_hook_and_draw_no_random_number(tiny):
    model, calls = inject_model(tiny("llama"), quantize="int8"), []
    for name in ("self_attn", "mlp.down_proj"):
        part = model.model.layers[0].get_submodule(name)
        part.register_forward_hook(lambda *_, name=name: calls.append(name))
    state = torch.get_rng_state()
    with torch.no_grad():
        model(IDS)
    assert calls == ["self_attn", "mlp.down_proj"] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("exclude", [(), "down_proj"])
def test_no_trial_or_pass_keeps_the_weights(tiny, exclude):
    model = inject_model(tiny("qwen2"), quantize="int8", exclude=exclude)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight.packed.untyped_storage())
    gc.collect()
    gc.disable()
    try:
        model.generate(IDS, min_new_tokens=10, max_new_tokens=10)
        del model
        assert weight() is None
    finally:
        gc.enable()
