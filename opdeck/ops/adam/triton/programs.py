"""Adam's rule in Triton."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.optimizers.triton.programs import one_minus_exp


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
