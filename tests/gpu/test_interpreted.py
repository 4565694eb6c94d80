"""Runs the checks under Triton's interpreter, which must be chosen before Triton is imported."""

import sys
from pathlib import Path

from support import ROOT, run


def test_every_triton_kernel_under_the_interpreter():
    names = ("sample", "path", "size", "tuning")
    files = [Path(__file__).with_name(f"{name}_checks.py") for name in names]
    pytest = (sys.executable, "-m", "pytest", "-q", "-p", "gpu.harness", "-p", "no:cacheprovider")
    summary = run(*pytest, *files, cwd=ROOT, TRITON_INTERPRET=1).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
