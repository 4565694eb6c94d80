"""Adagrad on a GPU."""

from functools import partial

from opdeck.ops._common.optimizers.triton import kernels_for, typical_calls_of
from opdeck.ops.adagrad.reference import RULE, Settings
from opdeck.ops.adagrad.samples import samples

from . import programs


def factors(s: Settings) -> tuple[float, ...]:
    return s.lr_decay, s.eps, s.weight_decay


adagrad_, adagrad_8bit_ = kernels_for(RULE, factors, programs.advance)
typical_calls = partial(typical_calls_of, samples)
