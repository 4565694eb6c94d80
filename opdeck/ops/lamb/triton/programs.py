"""LAMB's rule in Triton."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.optimizers.triton.programs import one_minus_exp


@triton.jit
def advance(value, grad, first, second, c, rate, step, factors, MOMENTS: tl.constexpr):
    beta1, gain1, beta2, gain2, _, _, _, _, _ = factors
    return value, first * beta1 + grad * gain1, second * beta2 + gain2 * grad * grad, c


@triton.jit
def direction(value, first, second, step, factors):
    _, _, _, _, log1, log2, eps, inner_eps, decay = factors
    step = tl.maximum(step, 1.0)  # or no correction would be zero times infinity
    deviation = tl.sqrt_rn(second * (1 / one_minus_exp(step * log2)) + inner_eps) + eps
    return first * (1 / one_minus_exp(step * log1)) / deviation + value * decay
