"""Checks an outside op's `backward` in the user's process, at the first call that needs it.

The check must leave that process as it was, and must never stop a program whose op is right.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import HALF_TYPES, has_values, tensors_in
from opdeck._utils.threads import run_in_new_thread
from opdeck._utils.torch_internals import without_modes
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.gradient import GradientError
from opdeck.op_builder.contract.kernel import REFERENCE, Kernel
from opdeck.op_builder.contract.operator import Operator
from opdeck.op_builder.contract.sample import Sample
from opdeck.op_builder.contract.target import target_for

from .arguments import copy_arguments, numbered_samples
from .failures import Mismatch, locating
from .gradients import GradientCheck, differentiable
from .randomness import has_rng_state, keeping_rng_states

# The program may have asked for fp32 products in TF32 or bf16.
_SHARE = 2.0**-5


def check_before_use(
    kind: type[Declaration], operator: Operator, needs: set[str], like: Tensor
) -> bool:
    """Raises if the quick samples show these gradients to be wrong. `like` gives the device.

    False asks for another time. Autograd does not take the place of a wrong `backward`, since the
    reference may be the one that is wrong.
    """
    target = None
    with tolerating(Exception):  # a fake tensor's device need not be on this machine
        target = None if like.is_meta else target_for(like.device.type)
    if target is None or target.is_capturing():
        return False
    builder = kind(target)
    # Where a draw could be neither seen nor taken back, the formula is checked on the host.
    device = like.device if has_rng_state(like.device) else torch.device("cpu")
    errors: list[BaseException] = []

    def run() -> None:
        # The waiting caller may be the compiler, or the thread that runs autograd on this device.
        eager = nullcontext() if has_values(like) else torch.compiler.set_stance("force_eager")
        in_this_thread = torch.autograd.set_multithreading_enabled(False)
        with _noting(errors), eager, in_this_thread, keeping_rng_states(device):
            for number, sample in _chosen_samples(builder, operator):
                with _noting(errors), locating(builder, number, quick=True):
                    _check(builder, sample, needs, device)

    # The caller may be importing the op's package, and another thread would wait for it for ever.
    with without_modes():
        builder.samplers()
    run_in_new_thread(run)

    if wrong := [error for error in errors if isinstance(error, Mismatch)]:
        raise GradientError(
            f"{operator.name}'s backward is not the gradient of its reference. {wrong[0]}\n"
            "If the difference is meant, give the reference that gradient too, with `detach`."
        )
    if errors:
        message = f"{operator.name}'s backward could not be checked on its samples: {errors[0]!r}"
        warnings.warn(message, stacklevel=2)
    return True


@contextmanager
def _noting(errors: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # even SystemExit would end the thread unseen
        errors.append(error)


def _chosen_samples(builder: Declaration, operator: Operator) -> list[tuple[int, Sample]]:
    """A wrong formula is wrong in fp32 too, where rounding cannot be mistaken for it."""

    def has_halves(sample: Sample) -> bool:
        return any(tensor.dtype in HALF_TYPES for tensor in tensors_in(sample.args))

    if not (own := numbered_samples(builder, operator)):
        raise LookupError("it has no quick sample")
    return [(number, sample) for number, sample in own if not has_halves(sample)] or own


def _check(builder: Declaration, sample: Sample, needs: set[str], device: torch.device) -> None:
    names = needs & differentiable(builder.kernel_operators[sample.operator], sample.args)

    def run(sample: Sample) -> set[str]:
        check = GradientCheck(builder, Kernel(REFERENCE, {}), sample, str(device), _SHARE)
        compared = check.run(names)
        if check.autograd_error:
            raise check.autograd_error
        return compared

    try:
        run(sample)
    except Mismatch:
        # A formula that holds in float64 is right, though it may overflow on an extreme sample.
        with tolerating(Exception):
            if run(replace(sample, args=copy_arguments(sample.args, floats=torch.float64))):
                return
        raise
