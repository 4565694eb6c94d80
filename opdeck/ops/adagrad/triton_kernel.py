"""Adagrad's rule on a GPU."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import triton
import triton.language as tl

from opdeck.ops._optimizers.triton_launches import kernels_for, typical_calls_of

from . import OPERATORS, Settings
from .samples import samples


def factors(s: Settings) -> tuple[float, ...]:
    return s.lr_decay, s.eps, s.weight_decay


@triton.jit
def advance(value, grad, total, b, c, rate, step, numbers, MOMENTS: tl.constexpr):
    lr_decay, eps, decay = numbers
    if decay != 0:
        grad += decay * value
    total += grad * grad
    grad *= rate / (1 + (step - 1) * lr_decay)
    return value - grad / (tl.sqrt_rn(total) + eps), total, b, c


adagrad_, adagrad_8bit_ = kernels_for(OPERATORS.rule, factors, advance)
typical_calls = partial(typical_calls_of, samples)
