"""Lion's rule in Triton."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def advance(value, grad, moment, b, c, rate, step, factors, MOMENTS: tl.constexpr):
    beta1, gain1, beta2, gain2, decay = factors
    blend = moment * beta1 + grad * gain1
    sign = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    return value * (1 - rate * decay) - rate * sign, moment * beta2 + grad * gain2, b, c
