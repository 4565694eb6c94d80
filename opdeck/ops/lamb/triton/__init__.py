"""LAMB on a GPU."""

from functools import partial

from opdeck.ops._common.optimizers.triton import kernels_for, logarithm, typical_calls_of
from opdeck.ops.lamb.reference import RULE, Settings
from opdeck.ops.lamb.samples import samples

from . import programs


def factors(s: Settings) -> tuple[float, ...]:
    betas = (s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2)
    logs = (logarithm(beta, s.bias_correction) for beta in (s.beta1, s.beta2))
    return (*betas, *logs, s.eps, s.inner_eps, s.weight_decay)


lamb_, lamb_8bit_ = kernels_for(RULE, factors, programs.advance, programs.direction)
typical_calls = partial(typical_calls_of, samples)
