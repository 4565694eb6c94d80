"""Modules of any class that compute one of our norms, and others that only look like one."""

import copy
import importlib
import pickle

import pytest
import torch
from models import IDS, error
from support import native_only, operators
from torch import nn
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.inject import OnKernels

uses_native_kernels = native_only("norm")
WIDTH = 24
OUR_OPS = {"norm", "gated_norm"}


def library(package, name, *args, **kwargs):
    def build():
        file = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        return getattr(file, name)(*args, **kwargs)

    return build


gemma = library("gemma", "GemmaRMSNorm", WIDTH)
# The module, and the operator that it must run on
NORMS = {
    "one plus weight": (gemma, "norm"),
    "no weight": (library("nanochat", "NanoChatRMSNorm"), "norm"),
    "a layer norm by hand": (library("cohere", "CohereLayerNorm", WIDTH), "norm"),
    "an epsilon in the code": (library("olmo", "OlmoLayerNorm", WIDTH), "norm"),
    "a subclass with a bias": (library("nemotron", "NemotronLayerNorm1P", WIDTH), "norm"),
    "the gate last": (library("qwen3_5", "Qwen3_5RMSNormGated", WIDTH), "gated_norm"),
    "the gate first, in groups": (library("zamba2", "Zamba2RMSNormGated", WIDTH, 8), "gated_norm"),
}


def pair(build, dtype=torch.float32):
    """The module with random parameters, and an injected copy."""
    stock = build().to(dtype).eval().requires_grad_(False)
    for parameter in stock.parameters():
        parameter.normal_()
    return stock, inject_model(copy.deepcopy(stock))


@torch.no_grad()
def run(module, *inputs):
    """Its result, and those of our operators that it ran."""
    return module(*inputs), operators(lambda: module(*inputs)) & OUR_OPS


@pytest.mark.parametrize("form", NORMS)
def test_each_form_runs_on_the_kernel(form):
    build, operator = NORMS[form]
    for dtype, tolerance in ((torch.float32, 1e-6), (torch.bfloat16, 1e-2)):
        stock, ours = pair(build, dtype)
        assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
        x, gate = torch.randn(2, 2, 5, WIDTH, dtype=dtype)
        inputs = (x * 1e-3, gate) if operator == "gated_norm" else (x * 1e-3,)
        (actual, ran), expected = run(ours, *inputs), stock(*inputs)
        assert ran == {operator} and actual.dtype is expected.dtype
        assert error(actual, expected) < tolerance


def test_a_result_has_the_stock_layout_and_dtype():
    heads = torch.randn(2, 5, 3, WIDTH).transpose(1, 2)
    for form in ("one plus weight", "an epsilon in the code"):
        stock, ours = pair(NORMS[form][0])
        for x in (heads, heads.half()):
            actual, ran = run(ours, x)
            assert ran == {"norm"}
            assert_close(actual, stock(x), check_stride=True)


def test_a_changed_attribute_is_obeyed():
    stock, ours = pair(gemma)
    x = torch.randn(3, WIDTH) / 10
    run(ours, x)
    stock.eps = ours.eps = 0.01
    actual, ran = run(ours, x)
    assert ran == {"norm"}
    assert_close(actual, stock(x))


def test_a_later_patch_is_called_as_often_as_in_the_stock_module(monkeypatch):
    (stock, ours), x, calls = pair(gemma), torch.randn(3, WIDTH), []
    run(ours, x)
    with monkeypatch.context() as patch:
        patch.setattr(type(stock), "_norm", lambda self, x: calls.append(x) or x)
        with torch.no_grad():
            assert torch.equal(ours(x), x * (1 + ours.weight)) and len(calls) == 1
    assert run(ours, x)[1] == {"norm"}


def test_gradients_come_from_the_modules_own_code():
    (stock, ours), x = pair(gemma), torch.randn(3, WIDTH, requires_grad=True)
    assert not operators(lambda: ours(x)) & OUR_OPS
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (ours, stock)))


def test_copies_and_pickles_keep_the_kernel_and_have_their_own_weights():
    (_, ours), x = pair(gemma), torch.randn(3, WIDTH)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        twin.weight.fill_(-1)
        actual, ran = run(twin, x)
        assert ran == {"norm"} and not actual.any()


def test_a_copy_keeps_a_class_that_was_derived_from_ours():
    ours = pair(gemma)[1]
    ours.__class__ = type("Derived", (type(ours),), {})
    assert type(copy.deepcopy(ours)) is type(ours)


def test_a_model_keeps_its_logits_and_the_random_state(tiny):
    model = tiny("gemma3")
    expected, state = run(model, IDS)[0].logits, torch.get_rng_state()
    actual, ran = run(inject_model(model), IDS)
    assert ran == {"norm"} and torch.equal(torch.get_rng_state(), state)
    assert error(actual.logits, expected) < 1e-5


class Outside(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.gain = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.tiny, self.calls = 1e-5, 0

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        spread = centred.square().mean(-1, keepdim=True)
        return self.gain * centred / torch.sqrt(spread + self.tiny) + self.shift


class Inherits(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)


class EpsilonOutsideTheRoot(Outside):
    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True).sqrt() + self.tiny)


class Clamps(Outside):
    def forward(self, x):
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.tiny)
        return (self.gain * normed + self.shift).clamp(-65504, 65504)


class MendsNaN(Outside):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.tiny)
        return self.gain * normed.nan_to_num() + self.shift


class OverTokens(Outside):
    def forward(self, x):
        return self.gain * x * torch.rsqrt(x.square().mean(-2, keepdim=True) + self.tiny)


class Counts(Outside):
    def forward(self, x):
        self.calls += 1
        return self.gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.tiny)


@pytest.mark.parametrize("kind", [Outside, Inherits])
def test_a_class_from_outside_runs_on_the_kernel(kind):
    (stock, ours), x = pair(kind), torch.randn(3, WIDTH) + 2
    actual, ran = run(ours, x)
    assert ran == {"norm"}
    assert_close(actual, stock(x))


@pytest.mark.parametrize("kind", [EpsilonOutsideTheRoot, Clamps, MendsNaN, OverTokens, Counts])
def test_a_look_alike_is_left_alone(kind):
    _, ours = pair(kind)
    assert not isinstance(ours, OnKernels) and ours.calls == 0


def test_a_forward_that_is_patched_in_later_is_obeyed(monkeypatch):
    (stock, ours), x = pair(Outside), torch.randn(3, WIDTH)
    assert run(ours, x)[1] == {"norm"}
    monkeypatch.setattr(Outside, "forward", OverTokens.forward)
    actual, ran = run(ours, x)
    assert not ran and torch.equal(actual, stock(x))


def test_the_compiler_sees_the_modules_own_code():
    (stock, ours), x = pair(Outside), torch.randn(3, WIDTH)
    with torch.no_grad():
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="eager")(x), stock(x))
