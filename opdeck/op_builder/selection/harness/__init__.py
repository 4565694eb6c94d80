"""Runs a kernel on its op's samples, and holds it to the reference."""

from opdeck.op_builder.contract.sample import samples_of

from .arguments import copy_arguments, device_for
from .first_use import check_before_use
from .gradients import check_gradients
from .refusals import check_refusals, spoiled_calls
from .results import check_sample
from .suite import check_samples

__all__ = [
    "check_before_use",
    "check_gradients",
    "check_refusals",
    "check_sample",
    "check_samples",
    "copy_arguments",
    "device_for",
    "samples_of",
    "spoiled_calls",
]
