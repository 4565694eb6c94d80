"""Changes one scalar of a sample at a time, so that a kernel which ignores it cannot pass."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import tensors_in
from opdeck.op_builder.contract.operator import Operator
from opdeck.op_builder.contract.sample import Sample

from .arguments import copy_arguments
from .results import results_of

_SAMPLES_TRIED = 4
_CLEAR_CHANGE = 0.03  # relative to a result's largest value: well above bf16's rounding


def variants(
    operator: Operator, samples: Sequence[tuple[int, Sample]], *, with_integers: bool
) -> Iterator[tuple[int, str, Sample]]:
    """For each scalar, a sample in which a new value of it clearly changes the reference's results.

    It yields the original sample's index, the argument's name and the new sample. An integer may be
    a size on which a kernel relies, so it is not changed in the check before first use.
    """
    bases = [(number, s) for number, s in samples if _is_plain(s)][:_SAMPLES_TRIED]
    for position, name in enumerate(operator.argument_types):
        changes = (
            (number, sample, _with_value(sample, position, name, value))
            for number, sample in bases
            for value in _other_values(sample.args[position], with_integers)
        )
        for number, sample, changed in changes:
            if _differ_clearly(operator, sample, changed):
                yield number, name, changed
                break


def never_varied(operator: Operator, samples: Sequence[Sample]) -> list[str]:
    """The arguments, other than tensors, that are the same in every sample."""
    names = []
    for position, name in enumerate(operator.argument_types):
        values = [sample.args[position] for sample in samples]
        if not tensors_in(values) and len(set(map(repr, values))) == 1:
            names.append(name)
    return names


def _is_plain(sample: Sample) -> bool:
    """A sample with its own oracle, check or tolerance may be valid only for its own scalars."""
    has_atol = isinstance(sample.atol, Tensor) or sample.atol
    has_values = any(tensor.numel() for tensor in tensors_in(sample.args))
    return has_values and not (sample.exact or sample.oracle or sample.check or has_atol)


def _other_values(value: object, with_integers: bool) -> list[object]:
    """The nearest come first, since they are the likeliest to make sense."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        # The second is valid as an eps, a learning rate, a probability or a decay.
        return [value * 0.75, 0.375]
    if isinstance(value, int) and with_integers:
        return [value + 1, value - 1, value * 2, value // 2]
    return []


def _with_value(sample: Sample, position: int, name: str, value: object) -> Sample:
    args = (*sample.args[:position], value, *sample.args[position + 1 :])
    return replace(sample, args=args, label=f"{sample.label or 'a sample'}, with {name}={value!r}")


def _differ_clearly(operator: Operator, sample: Sample, changed: Sample) -> bool:
    with tolerating(Exception):  # `outputs` or the reference refuses the new value
        before, after = (
            results_of(operator, operator.on_reference, copy_arguments(each.args))
            for each in (sample, changed)
        )
        pairs = [(old.double(), new.double()) for old, new in zip(before, after, strict=True)]
        if any(old.shape != new.shape for old, new in pairs):
            return True
        if all(torch.equal(old.isfinite(), new.isfinite()) for old, new in pairs):
            return any(_is_far(old, new) for old, new in pairs if old.numel())
    return False


def _is_far(old: Tensor, new: Tensor) -> bool:
    old, new = (values.nan_to_num(0.0, 0.0, 0.0) for values in (old, new))
    return bool((new - old).abs().max() > _CLEAR_CHANGE * old.abs().max())
