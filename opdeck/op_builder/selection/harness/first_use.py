"""Checks a plugin op's `backward` in the user's process, at the first call that needs it.

The check must leave the process's state as it was, and must never stop a program whose op is right.
It calls `backward` and the reference on the quick samples, so they must not keep state between
calls. If either raises, or there is no quick sample, it only warns.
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

# This is loose because the program may have enabled TF32 or bf16 for fp32 matmuls.
_RTOL = 2.0**-5


def check_before_use(
    builder_class: type[Declaration], operator: Operator, needs: set[str], like: Tensor
) -> bool:
    """Raise if the quick samples show these gradients to be wrong. `like` gives the device.

    Returns False if the check cannot run now, as during a graph capture. A wrong `backward` does
    not fall back to autograd through the reference, since the reference may be the one that is
    wrong.
    """
    target = None
    with tolerating(Exception):  # a fake tensor's device need not be on this machine
        target = None if like.is_meta else target_for(like.device.type)
    if target is None or target.is_capturing():
        return False
    builder = builder_class(target)
    # If the device's RNG state cannot be saved and restored, check on the CPU instead.
    device = like.device if has_rng_state(like.device) else torch.device("cpu")
    errors: list[BaseException] = []

    def run() -> None:
        # The waiting caller may be the compiler, or the thread that runs autograd on this device.
        eager = nullcontext() if has_values(like) else torch.compiler.set_stance("force_eager")
        in_this_thread = torch.autograd.set_multithreading_enabled(False)
        with _collecting(errors), eager, in_this_thread, keeping_rng_states(device):
            for number, sample in _chosen_samples(builder, operator):
                with _collecting(errors), locating(builder, number, quick=True):
                    _check(builder, sample, needs, device)

    # Import the samples on this thread. If the caller is importing the op's package, another thread
    # would deadlock on the import lock.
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
def _collecting(errors: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # even SystemExit would end the thread silently
        errors.append(error)


def _chosen_samples(builder: Declaration, operator: Operator) -> list[tuple[int, Sample]]:
    """Prefer fp32 samples, in which rounding cannot be mistaken for a wrong gradient."""

    def has_halves(sample: Sample) -> bool:
        return any(tensor.dtype in HALF_TYPES for tensor in tensors_in(sample.args))

    if not (own := numbered_samples(builder, operator)):
        raise LookupError("it has no quick sample")
    return [(number, sample) for number, sample in own if not has_halves(sample)] or own


def _check(builder: Declaration, sample: Sample, needs: set[str], device: torch.device) -> None:
    names = needs & differentiable(builder.kernel_operators[sample.operator], sample.args)

    def run(sample: Sample) -> set[str]:
        check = GradientCheck(builder, Kernel(REFERENCE, {}), sample, str(device), _RTOL)
        compared = check.run(names)
        if check.autograd_error:
            raise check.autograd_error
        return compared

    try:
        run(sample)
    except Mismatch:
        # A `backward` that is right in float64 may still overflow in fp32 on an extreme sample.
        with tolerating(Exception):
            if run(replace(sample, args=copy_arguments(sample.args, floats=torch.float64))):
                return
        raise
