"""Turns an exception into a `KernelError`, unless a signal handler or a time limit raised it."""

import contextlib
import re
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


def place_of_first_error(failure: KernelError | None) -> str | None:
    """Such as "kernel.cpp:12:5", if the failure quotes a compiler that names one."""
    match = re.search(r"([^\s:]+:\d+(:\d+)?): (fatal )?error", str(failure))
    return match[1] if match else None


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    if isinstance(error, subprocess.CalledProcessError) and (said := error.stderr or error.output):
        # The command's output says why, and the exception's message leaves that out.
        output = said.decode(errors="replace") if isinstance(said, bytes) else said
        text = f"its command failed with status {error.returncode}: {output}"
    return text.strip()[:MESSAGE_CHARACTERS]
