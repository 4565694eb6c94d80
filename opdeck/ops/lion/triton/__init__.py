"""Lion on a GPU."""

from functools import partial

from opdeck.ops._common.optimizers.triton import kernels_for, typical_calls_of
from opdeck.ops.lion.reference import RULE, Settings
from opdeck.ops.lion.samples import samples

from . import programs


def factors(s: Settings) -> tuple[float, ...]:
    return s.beta1, 1 - s.beta1, s.beta2, 1 - s.beta2, s.weight_decay


lion_, lion_8bit_ = kernels_for(RULE, factors, programs.advance)
typical_calls = partial(typical_calls_of, samples)
