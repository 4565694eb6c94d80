"""Everything that a kernel is checked for, sample by sample."""

from collections.abc import Iterator
from contextlib import contextmanager

from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.sample import samples_of
from opdeck.op_builder.selection.portability import check_portable

from .failures import Mismatch
from .refusals import check_refusals
from .results import check_sample


def check_samples(builder: Declaration, kernel: Kernel, quick: bool) -> int:
    count = 0
    for number, sample in enumerate(samples_of(builder, quick)):
        if sample.operator in kernel.functions:
            with _locating(builder, number, quick):
                check_sample(builder, kernel, sample)
            count += 1
    if quick:
        return count
    for sample in samples_of(builder, quick=True):
        if sample.operator in kernel.functions:
            check_refusals(builder, kernel, sample)
        operator = builder.kernel_operators[sample.operator]
        if not operator.host_only:
            check_portable(sample.operator, operator.reference, sample.args)
    return count


@contextmanager
def _locating(builder: Declaration, number: int, quick: bool) -> Iterator[None]:
    """Adds to a failure how to get its sample again."""
    try:
        yield
    except Mismatch as error:
        made = f"{'opdeck.ops.' * builder.is_built_in()}{type(builder).__name__}()"
        again = f"list(opdeck.op_builder.samples_of({made}, quick={quick}))[{number}]"
        raise Mismatch(f"{error}\n  The sample is {again}") from None
