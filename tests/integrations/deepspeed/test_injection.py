"""`init_inference(replace_with_kernel_inject=True)`, under a transformers that it supports."""

import sys
from pathlib import Path

import pytest
from support import aside, run


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_injected_models_give_the_stock_logits_and_text(backend):
    script = Path(__file__).with_name("injected_models.py")
    lines = run(sys.executable, script, DS_ACCELERATOR=backend, PYTHONPATH=aside("transformers"))
    assert {"checked gpt2", "checked bert", "checked llama"} <= set(lines.stdout.splitlines())
