"""Whether Triton's `dot` uses the current GPU's tensor cores, found by compiling a small kernel.

On a T4 it does not, although cuBLAS does.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .triton import INTERPRETED

_answers: dict[str, bool] = {}  # by target


def has_tensor_cores() -> bool:
    if INTERPRETED:
        return True
    target = triton.runtime.driver.active.get_current_target()
    if (key := repr(target)) not in _answers:
        source = triton.compiler.ASTSource(_square, {"matrix": "*fp16"})
        # Triton's IR uses this name for the tensor-core layout of every vendor.
        _answers[key] = "#mma" in triton.compile(source, target).asm["ttgir"]
    return _answers[key]


@triton.jit
def _square(matrix):
    at = matrix + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)).to(tl.float16))
