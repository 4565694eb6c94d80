"""Lion's rule on a GPU."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import triton
import triton.language as tl

from opdeck.ops._optimizers.triton_launches import kernels_for, typical_calls_of

from . import OPERATORS, Settings
from .samples import samples


def _factors(s: Settings) -> tuple[float, ...]:
    return s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, s.weight_decay


@triton.jit
def _advance(value, grad, moment, b, c, rate, step, factors, MOMENTS: tl.constexpr):
    beta1, gain1, beta2, gain2, decay = factors
    blend = moment * beta1 + grad * gain1
    sign = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    return value * (1 - rate * decay) - rate * sign, moment * beta2 + grad * gain2, b, c


lion_, lion_8bit_ = kernels_for(OPERATORS.rule, _factors, _advance)
typical_calls = partial(typical_calls_of, samples)
