"""examples/finetune.py, on a published model."""

import re
import sys

from support import ROOT, run


def test_the_loss_falls_on_our_kernels():
    options = ("--steps", 8, "--batch", 2, "--length", 24, "--lr", 2e-4)
    output = run(sys.executable, ROOT / "examples/finetune.py", *options).stdout
    assert "injected norms: 13, kernels: {'norm': 'cpp', 'adam': 'cpp'}" in output
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)", output).groups())
    assert after < 0.8 * before
