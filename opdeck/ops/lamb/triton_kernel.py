"""LAMB's rule on a GPU."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import triton
import triton.language as tl

from opdeck.ops._optimizers.triton_launches import kernels_for, logarithm, typical_calls_of
from opdeck.ops._optimizers.triton_programs import one_minus_exp

from . import OPERATORS, Settings
from .samples import samples


def _factors(s: Settings) -> tuple[float, ...]:
    betas = (s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2)
    logs = (logarithm(beta, s.bias_correction) for beta in (s.beta1, s.beta2))
    return (*betas, *logs, s.eps, s.inner_eps, s.weight_decay)


@triton.jit
def _advance(value, grad, first, second, c, rate, step, factors, MOMENTS: tl.constexpr):
    beta1, gain1, beta2, gain2, _, _, _, _, _ = factors
    return value, first * beta1 + grad * gain1, second * beta2 + gain2 * grad * grad, c


@triton.jit
def _direction(value, first, second, step, factors):
    _, _, _, _, log1, log2, eps, inner_eps, decay = factors
    step = tl.maximum(step, 1.0)  # or no correction would be zero times infinity
    deviation = tl.sqrt_rn(second * (1 / one_minus_exp(step * log2)) + inner_eps) + eps
    return first * (1 / one_minus_exp(step * log1)) / deviation + value * decay


lamb_, lamb_8bit_ = kernels_for(OPERATORS.rule, _factors, _advance, _direction)
typical_calls = partial(typical_calls_of, samples)
