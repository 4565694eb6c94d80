"""Adagrad's rule in Triton."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def advance(value, grad, total, b, c, rate, step, numbers, MOMENTS: tl.constexpr):
    lr_decay, eps, decay = numbers
    if decay != 0:
        grad += decay * value
    total += grad * grad
    grad *= rate / (1 + (step - 1) * lr_decay)
    return value - grad / (tl.sqrt_rn(total) + eps), total, b, c
