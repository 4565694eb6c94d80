"""The harness that runs the Triton kernels: on the GPU, or under TRITON_INTERPRET=1 on the CPU.

Its users are named `*_checks.py`, which pytest collects only when it is given their paths.
"""

import os

import pytest

from opdeck import get_accelerator
from opdeck.op_builder import Target, all_ops
from opdeck.op_builder.selection.harness import check_sample, copy_arguments
from opdeck.op_builder.selection.technologies import candidates

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else get_accelerator().device_name()
if not INTERPRETED and DEVICE == "cpu":
    pytest.exit("these checks need a GPU, or TRITON_INTERPRET=1", returncode=2)

HOST_ONLY = ("all_reduce", "float_linear", "per_token_linear", "repack", "replay")
OPS = all_ops(Target("triton-only", DEVICE, ("triton", "reference")))
OPS = {name: op for name, op in OPS.items() if op.namespace == "opdeck" and name not in HOST_ONLY}
each_op = pytest.mark.parametrize("op", OPS)


class KernelHarness:
    def __init__(self, interpreter):
        self.interpreter = interpreter

    def kernel(self, op):
        """Without the check on first use, whose failure would put the reference in its place."""
        (candidate,) = candidates(OPS[op])
        return candidate.load()

    def check(self, op, *samples):
        assert samples
        kernel = self.kernel(op)
        for sample in samples:
            if self.interpreter:
                self.interpreter.forget_tensors()
            check_sample(OPS[op], kernel, sample)

    def call(self, op, operator, *args):
        return self.kernel(op).functions[operator](*copy_arguments(args, DEVICE))


@pytest.fixture
def harness(monkeypatch):
    if not INTERPRETED:
        return KernelHarness(None)
    from gpu.strict_interpreter import StrictInterpreter

    return KernelHarness(StrictInterpreter(monkeypatch))
