"""Runs a kernel on its op's samples, and compares it with the reference.

`suite` lists the checks. A tolerance is measured by running the reference on perturbed inputs, so
it needs no knowledge of the operator. The samples of opdeck's own ops are in turn measured by
mutation testing, in `tests/ops/mutation`.
"""

from opdeck.op_builder.contract.sample import samples_of

from .arguments import copy_arguments, device_for
from .bad_arguments import check_bad_arguments, corrupted_calls
from .first_use import check_before_use
from .gradients import check_gradients
from .results import check_sample
from .suite import check_samples

__all__ = [
    "check_bad_arguments",
    "check_before_use",
    "check_gradients",
    "check_sample",
    "check_samples",
    "copy_arguments",
    "corrupted_calls",
    "device_for",
    "samples_of",
]
