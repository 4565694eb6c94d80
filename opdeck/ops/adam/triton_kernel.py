"""Adam's rule on a GPU."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import triton
import triton.language as tl

from opdeck.ops._optimizers.triton_launches import kernels_for, logarithm, typical_calls_of
from opdeck.ops._optimizers.triton_programs import one_minus_exp

from . import OPERATORS, Settings
from .samples import samples


def factors(s: Settings) -> tuple[float, ...]:
    decays = (0, s.weight_decay) if s.decoupled else (s.weight_decay, 0)
    logs = (logarithm(beta, s.bias_correction) for beta in (s.beta1, s.beta2))
    return (*decays, s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, *logs, s.eps)


@triton.jit
def advance(value, grad, first, second, highest, rate, step, numbers, MOMENTS: tl.constexpr):
    coupled, decoupled, beta1, gain1, beta2, gain2, log1, log2, eps = numbers
    if coupled != 0:
        grad += coupled * value
    # Interpolating from the nearer end is exact when beta1 is 0 or 1.
    first = tl.where(gain1 < 0.5, first + (grad - first) * gain1, grad - (grad - first) * beta1)
    second = second * beta2 + gain2 * grad * grad
    highest = (
        tl.maximum(highest, second, propagate_nan=tl.PropagateNan.ALL) if MOMENTS == 3 else second
    )
    value *= 1 - rate * decoupled
    deviation = tl.sqrt_rn(highest) * tl.rsqrt(one_minus_exp(step * log2)) + eps
    descent = first * (rate / one_minus_exp(step * log1))
    return value - descent / deviation, first, second, highest


adam_, adam_8bit_ = kernels_for(OPERATORS.rule, factors, advance)
typical_calls = partial(typical_calls_of, samples)
