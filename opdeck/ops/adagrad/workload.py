"""The calls that are timed, which are those of every optimizer."""

from functools import partial

from opdeck.ops._common.optimizers.workload import workload_of

from .samples import samples

workload = partial(workload_of, samples)
