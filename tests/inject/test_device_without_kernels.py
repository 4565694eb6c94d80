import sys
from pathlib import Path

import pytest
import torch
from models import IDS
from support import ROOT, operators, run

import opdeck
from opdeck.op_builder.selection.dispatch import reset_kernels


def test_it_is_never_slower_than_stock():
    checks = Path(__file__).with_name("device_checks.py")
    pytest = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
    assert "skipped" not in run(*pytest, checks, cwd=ROOT, DS_ACCELERATOR="sim").stdout


@pytest.fixture
def without_a_compiler(monkeypatch):
    monkeypatch.setenv("OPDECK_KERNELS", "reference")
    reset_kernels()
    yield
    monkeypatch.undo()
    reset_kernels()


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("change", [opdeck.inject_model, opdeck.kernelize])
def test_a_cpu_without_kernels_runs_no_reference(
    without_a_compiler, tiny, change, family, needs_grad
):
    model = tiny(family)
    expected = model(IDS).logits
    change(model)
    with torch.set_grad_enabled(needs_grad):
        torch.testing.assert_close(model(IDS).logits, expected)
        ran = operators(lambda: model(IDS))
    assert not ran & {"norm", "norm_forward", "rotate", "bias_activation", "attention"}
    assert ("aten::native_layer_norm" in ran) == (family == "gpt2")
