"""A quantized model's activations run our kernel only where they prove to compute the same."""

import pytest
import torch
from support import operators
from torch import nn
from transformers.activations import ACT2FN, gelu

from opdeck.inject.activations import KernelActivation

SERVED = ["silu", "swish", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]


@pytest.mark.parametrize("name", SERVED)
def test_each_spelling_of_ours(name):
    module, x = ACT2FN[name], torch.randn(3, 50) * 4
    expected, method = module(x), KernelActivation(module)
    assert method.applies()
    method.install()
    with torch.no_grad():
        assert "bias_activation" in operators(lambda: module(x[:, :20]))
        torch.testing.assert_close(module(x), expected, rtol=1e-5, atol=1e-6)
        assert module(x.t()).stride() == x.t().stride()
    assert torch.equal(module(x.requires_grad_()), expected)


def test_others_are_left():
    others = [ACT2FN[name] for name in ("gelu_10", "quick_gelu", "mish", "relu2", "prelu")]
    assert not any(KernelActivation(m).applies() for m in (*others, nn.SiLU(inplace=True)))


def test_one_that_all_of_a_librarys_models_share_is_left():
    assert KernelActivation(type(gelu)()).applies() and not KernelActivation(gelu).applies()


@torch.no_grad()
def test_a_later_change_is_obeyed():
    module, x = nn.GELU(), torch.linspace(-3, 3, 50)
    KernelActivation(module).install()
    exact = module(x)
    module.approximate = "tanh"
    torch.testing.assert_close(module(x), nn.functional.gelu(x, approximate="tanh"))
    assert (module(x) - exact).abs().max() > 1e-4
