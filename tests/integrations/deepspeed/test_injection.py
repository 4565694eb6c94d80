"""`init_inference(replace_with_kernel_inject=True)`, under a transformers that it supports."""

import sys
from pathlib import Path

import pytest
from support import aside, run

SCRIPT = Path(__file__).with_name("injected_models.py")


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_injected_models_give_the_stock_logits_and_text(backend):
    lines = run(sys.executable, SCRIPT, DS_ACCELERATOR=backend, PYTHONPATH=aside("transformers"))
    assert {"checked gpt2", "checked bert", "checked llama"} <= set(lines.stdout.splitlines())


def test_two_ranks_as_shards_or_as_replicas():
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    settings = {"DS_ACCELERATOR": "cpu", "PYTHONPATH": aside("transformers")}
    done = run(*torchrun, *local, SCRIPT, "--two-ranks", **settings)
    assert done.stdout.count("checked two ranks") == 2
