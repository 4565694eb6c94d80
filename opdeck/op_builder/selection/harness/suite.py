"""Everything that a kernel is checked for, sample by sample."""

import warnings
from dataclasses import replace

from torch import Tensor

from opdeck._utils.errors import is_interruption
from opdeck._utils.torch_internals import tree_map_only
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.operator import Operator
from opdeck.op_builder.contract.sample import Sample, samples_of

from .arguments import numbered_samples, with_margins
from .bad_arguments import check_bad_arguments
from .failures import Mismatch, locating
from .gradients import check_gradients
from .portability import check_portable
from .results import check_sample, is_own
from .variants import never_varied, variants


def check_samples(builder: Declaration, kernel: Kernel, quick: bool) -> int:
    """Run the checks, and return how many of the op's own samples ran."""
    count = 0
    for number, sample in enumerate(samples_of(builder, quick)):
        if sample.operator in kernel.functions:
            with locating(builder, number, quick):
                check_sample(builder, kernel, sample)
                if not quick and builder.kernel_operators[sample.operator].backward:
                    check_gradients(builder, kernel, sample, in_subsets=False)
            count += 1
    _check_in_larger_storage(builder, kernel)
    if not quick:
        _check_errors_gradients_and_portability(builder, kernel)
    # Mutation tests show that the samples of opdeck's own ops already vary every scalar.
    if not builder.is_built_in():
        for name in kernel.functions:
            varied = _check_variants(builder, kernel, builder.kernel_operators[name], quick)
            if not quick:
                _warn_of_constants(builder, builder.kernel_operators[name], varied)
    return count


def _check_in_larger_storage(builder: Declaration, kernel: Kernel) -> None:
    """Finds a kernel that ignores a storage offset, or reaches past the end of an argument."""
    # opdeck's own kernels are tested under sanitizers, so their first use can skip this.
    if all(is_own(builder, kernel, name) for name in kernel.functions):
        return
    for number, sample in enumerate(samples_of(builder, quick=True)):
        if sample.operator in kernel.functions and not is_own(builder, kernel, sample.operator):
            args = tree_map_only(Tensor, with_margins, sample.args)
            label = f"{sample.label or 'a sample'}, inside a larger storage"
            with locating(builder, number, quick=True, changed="offsets"):
                check_sample(builder, kernel, replace(sample, args=args, label=label))


def _check_errors_gradients_and_portability(builder: Declaration, kernel: Kernel) -> None:
    compared: dict[str, set[str]] = {}
    for number, sample in enumerate(samples_of(builder, quick=True)):
        operator = builder.kernel_operators[sample.operator]
        if sample.operator in kernel.functions:
            check_bad_arguments(builder, kernel, sample)
            if operator.backward:
                with locating(builder, number, quick=True):
                    names = check_gradients(builder, kernel, sample)
                compared.setdefault(operator.name, set()).update(names)
        if not operator.host_only:
            check_portable(sample.operator, operator.reference, sample.args)
    for name, arguments in compared.items():
        if not arguments:
            _warn(
                f"{name}'s backward is unchecked: on each sample it is random, or its reference "
                "has no gradient"
            )


def _check_variants(
    builder: Declaration, kernel: Kernel, operator: Operator, quick: bool
) -> set[str]:
    """Returns the names of the arguments that were varied."""
    own, varied = numbered_samples(builder, operator), set()
    for number, name, sample in variants(operator, own, with_integers=not quick):
        with locating(builder, number, quick=True, changed=name):
            if _accepts(builder, kernel, sample):
                varied.add(name)
                if operator.backward and not quick:
                    check_gradients(builder, kernel, sample, in_subsets=False)
    return varied


def _accepts(builder: Declaration, kernel: Kernel, sample: Sample) -> bool:
    """A kernel may raise on a value that its samples never have, but may not be wrong."""
    try:
        check_sample(builder, kernel, sample)
    except Exception as error:
        if isinstance(error, Mismatch) or is_interruption(error):
            raise
        return False
    return True


def _warn_of_constants(builder: Declaration, operator: Operator, varied: set[str]) -> None:
    every = [*samples_of(builder, quick=True), *samples_of(builder)]
    own = [sample for sample in every if sample.operator == operator.name]
    if names := [name for name in never_varied(operator, own) if name not in varied]:
        _warn(
            f"{operator.name}'s samples never vary {', '.join(names)}, so a kernel that ignores "
            f"{'them' if names[1:] else 'it'} would pass"
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # at the call of `check_kernel`
