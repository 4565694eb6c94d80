"""Reports a failure as a kernel's, and lets a signal handler's exception through."""

import contextlib
from collections.abc import Iterator

from opdeck._utils.errors import is_interruption
from opdeck.op_builder.contract.kernel import KernelError


@contextlib.contextmanager
def as_kernel_error(cause: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        if is_interruption(error):
            raise
        raise KernelError(f"{cause}: {error}") from error
