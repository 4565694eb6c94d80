"""Adam on a GPU."""

from functools import partial

from opdeck.ops._common.optimizers.triton import kernels_for, logarithm, typical_calls_of
from opdeck.ops.adam.reference import RULE, Settings
from opdeck.ops.adam.samples import samples

from . import programs


def factors(s: Settings) -> tuple[float, ...]:
    decays = (0, s.weight_decay) if s.decoupled else (s.weight_decay, 0)
    logs = (logarithm(beta, s.bias_correction) for beta in (s.beta1, s.beta2))
    return (*decays, s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, *logs, s.eps)


adam_, adam_8bit_ = kernels_for(RULE, factors, programs.advance)
typical_calls = partial(typical_calls_of, samples)
