import copy
import pickle

import pytest
import torch
from support import native_only
from torch import nn
from torch.testing import assert_close

import opdeck
from opdeck import inject_model
from opdeck.inject import VerificationError
from opdeck.nn import QuantizedLinear

uses_native_kernels = native_only("norm", "linear")
OURS = (opdeck.nn.LayerNorm, opdeck.nn.RMSNorm)


def norms(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Norm")]


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("family", ["llama", "qwen2", "olmo2", "roberta", "gpt2", "t5"])
def test_norms_are_swapped_and_nothing_else_changes(tiny, logits, family):
    model = tiny(family)
    expected, parameters = logits(model), dict(model.named_parameters())
    state = torch.get_rng_state()
    assert inject_model(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert norms(model) and all(isinstance(norm, OURS) for norm in norms(model))
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "olmo2", "t5"])
@pytest.mark.parametrize("types", [(torch.float16, torch.float32), (torch.float32, torch.float16)])
def test_each_family_keeps_its_rule_for_mixed_dtypes(tiny, family, types):
    stock = norms(tiny(family))[0].to(types[0])
    x = torch.randn(2, len(stock.weight), dtype=types[1])
    assert_close(inject_model(copy.deepcopy(stock))(x), stock(x), rtol=2e-3, atol=1e-3)


def test_subclasses_keep_their_class_and_patched_modules_their_floats():
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    patched = nn.Linear(8, 8)
    patched.forward = torch.relu
    model = inject_model(
        nn.Sequential(Shifted(8), Doubled(8, 8), patched, nn.Linear(8, 8)), quantize="int8"
    )
    assert [type(module) for module in model] == [Shifted, Doubled, nn.Linear, QuantizedLinear]
    assert model[1].weight.bits == 8 and type(patched.weight) is nn.Parameter


def test_training_gives_the_stock_gradients(tiny):
    stock, ids = tiny("llama").train(), torch.randint(99, (2, 9))
    models = (inject_model(copy.deepcopy(stock)), stock)
    for model in models:
        model(ids, labels=ids).loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma", "roberta", "gpt2", "t5"])
@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.03), ("int4", 0.3)])
def test_quantized_models_stay_close(tiny, logits, family, quantize, limit):
    model = tiny(family)
    expected = logits(model)
    inject_model(model, quantize=quantize)
    left = [n for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")]
    # This decoder's table is not its head too.
    bits = 5 if (family, quantize) == ("mistral", "int4") else 8
    assert not left and model.get_input_embeddings().weight.bits == bits
    assert 0 < error(logits(model), expected) < limit
    assert error(logits(model.bfloat16()), expected) < limit + 0.03


def test_a_tied_head_is_quantized_once_and_to_int8(tiny):
    model = inject_model(tiny("llama"), quantize="int4")
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)).to("meta").float()):
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        assert (twin.lm_head.bits, twin.model.layers[0].mlp.up_proj.bits) == (8, 5)
    assert torch.equal(model.model.embed_tokens(torch.arange(99)), model.lm_head.dequantize())


def test_the_head_is_not_spoiled_by_a_large_hidden_value(tiny):
    head = inject_model(tiny("roberta"), quantize="int8").get_output_embeddings()
    x = torch.randn(3, 64)
    x[:, 5] = 300
    expected = nn.functional.linear(x, head.dequantize(), head.bias)
    assert (head.weight.linear(x, head.bias) - expected).abs().max() > 0.05
    assert_close(head(x), expected, atol=1e-3, rtol=0)


def test_layers_are_left_out_by_name(tiny):
    model = inject_model(
        tiny("llama"), quantize="int8", exclude=["lm_head", "layers.0.mlp", "[kv]_proj"]
    )
    left = [n for n, m in model.named_modules() if type(m) is nn.Linear]
    assert len(left) == 1 + 3 + 4 and model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.raises(ValueError, match="no module's name matches 'head'"):
        inject_model(tiny("llama"), quantize="int8", exclude="head")


def test_hooks_and_shared_modules_survive():
    shared, seen = nn.Linear(8, 8), []
    handle = shared.register_forward_hook(lambda *_: seen.append(1))
    model = inject_model(nn.Sequential(shared, shared), quantize="int8")
    model(torch.ones(8))
    handle.remove()
    model(torch.ones(8))
    assert len(seen) == 2 and isinstance(shared, QuantizedLinear)


@pytest.mark.parametrize("failure", ["a NaN", "verify"])
def test_a_failure_leaves_the_model_as_it_was(tiny, logits, failure):
    model = tiny("llama")
    description, parameters, expected = repr(model), list(model.parameters()), logits(model)
    if failure == "verify":
        with pytest.raises(VerificationError, match="over the tolerance of 1e-06"):
            inject_model(model, quantize="int4", verify=torch.tensor([[5, 6]]), tolerance=1e-6)
    else:
        last = model.model.layers[1].mlp.down_proj.weight.data
        kept, last[0, 0] = last[0, 0].item(), torch.nan
        with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj: .* NaN"):
            inject_model(model, quantize="int8")
        last[0, 0] = kept
    assert repr(model) == description and "generate" not in vars(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(logits(model), expected)


def test_bad_requests(tiny):
    with pytest.raises(ValueError, match="'int8' or 'int4', not 'fp8'"):
        inject_model(nn.Linear(2, 2), quantize="fp8")
    with pytest.raises(ValueError, match="already quantized"):
        inject_model(inject_model(nn.Linear(2, 2), quantize="int8"), quantize="int4")
    with pytest.raises(TypeError, match="not str"):
        inject_model("gpt2")
