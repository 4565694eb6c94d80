"""Reports a failure as a kernel's, and lets a signal handler's exception through."""

import contextlib
import subprocess
from collections.abc import Iterator

from opdeck._utils.errors import is_interruption
from opdeck.op_builder.contract.kernel import KernelError

MESSAGE_CHARACTERS = 3000


@contextlib.contextmanager
def as_kernel_error(cause: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        if is_interruption(error) or isinstance(error, KernelError):
            raise
        raise KernelError(f"{cause}: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    """A failed command says why in its output, which its message leaves out."""
    text = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    if isinstance(error, subprocess.CalledProcessError) and (said := error.stderr or error.output):
        text += f"\n{said.decode(errors='replace') if isinstance(said, bytes) else said}"
    return text.strip()[:MESSAGE_CHARACTERS]
