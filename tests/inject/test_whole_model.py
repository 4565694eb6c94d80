"""Experts and token embeddings, and the warning about whatever stays in float."""

import copy
import io
import warnings

import pytest
import torch
from models import IDS, error, first_output
from safetensors.torch import load, save
from support import native_only, operators
from torch import nn

from opdeck import dequantize_model, inject_model
from opdeck.integrations.transformers.running.size import weight_bytes

uses_native_kernels = native_only("linear")
each_mixture = pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])


@pytest.mark.filterwarnings("error:.*stay in float")
@pytest.mark.parametrize("family", ["mixtral", "gemma", "qwen2"])
@pytest.mark.parametrize(("mode", "share"), [("int8", 0.3), ("int4", 0.22)])
def test_nearly_all_bytes_go(tiny, family, mode, share):
    stock = tiny(family, vocab_size=1000 if mode == "int8" else 99)
    size = weight_bytes(stock)
    assert weight_bytes(inject_model(stock, quantize=mode)) <= share * size


@each_mixture
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_experts_compute_what_their_float_values_do(tiny, family, mode):
    stock = tiny(family, initializer_range=0.2)
    for name, parameter in stock.named_parameters():
        if name.endswith("proj_bias"):
            nn.init.normal_(parameter)
    ours = inject_model(stock, quantize=mode).model.layers[0].mlp.experts
    theirs = dequantize_model(copy.deepcopy(ours))
    x, shares = torch.randn(300, 64, requires_grad=True), torch.rand(300, 2, requires_grad=True)
    choices, grad = torch.rand(300, 4).topk(2).indices, torch.randn(300, 64)
    results = []
    for experts in (ours, theirs):
        y = experts(x, choices, shares)
        results.append((y, *torch.autograd.grad(y, (x, shares), grad)))
    assert all(error(*pair) < 0.03 for pair in zip(*results, strict=True))
    with torch.no_grad():
        kernel = "expert_linear" if mode == "int8" else "compact_experts"
        assert kernel in operators(lambda: ours(x, choices, shares))
        assert error(ours(x[:1], choices[:1], shares[:1]), results[0][0][:1]) < 0.005
        with pytest.raises(IndexError, match="out of range for 4"):
            ours(x, choices + 1, shares)


@each_mixture
def test_a_mixtures_state_dict_pickle_and_moves(tiny, family):
    model, other = (inject_model(tiny(family), quantize="int4") for _ in range(2))
    other.to("meta").to_empty(device="cpu").load_state_dict(load(save(model.state_dict())))
    other.model.rotary_emb = model.model.rotary_emb
    torch.save(model, file := io.BytesIO())
    for twin in (other, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(first_output(twin), first_output(model))
    with torch.autocast("cpu"):
        assert error(model(IDS).logits, first_output(model)) < 0.1


@pytest.mark.parametrize(
    ("family", "was_float"),
    [("mixtral", ["experts", "embed_tokens"]), ("gpt_oss", ["experts"]), ("gemma", ["lm_head"])],
)
def test_a_state_dict_with_what_the_first_release_left_in_float(tiny, family, was_float):
    stored = inject_model(tiny(family), quantize="int8", exclude=was_float)
    model = inject_model(tiny(family), quantize="int8")
    model.load_state_dict(stored.state_dict())
    assert repr(model) == repr(stored) and model.num_parameters() == stored.num_parameters()
    assert torch.equal(first_output(model), first_output(stored))


def test_one_warning_for_floats_that_nobody_chose():
    def model():
        return nn.Sequential(nn.Conv1d(8, 8, 8), nn.Conv1d(8, 8, 8), nn.Linear(32, 32))

    with pytest.warns(UserWarning, match=r"49% of the weights .*49% in Conv1d") as said:
        inject_model(model(), quantize="int8")
    assert len(said) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        inject_model(model(), quantize="int8", exclude=["0", "1"])


@pytest.mark.parametrize("grad", [False, True])
def test_compiled_experts(tiny, grad):
    torch.compiler.reset()
    experts = inject_model(tiny("mixtral"), quantize="int8").model.layers[0].mlp.experts
    x, (shares, choices) = torch.randn(5, 64, requires_grad=True), torch.rand(5, 4).topk(2)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=not grad)
    with torch.set_grad_enabled(grad):
        results = [each(x, choices, shares) for each in (compiled, experts)]
    torch.testing.assert_close(*results)
    if grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
