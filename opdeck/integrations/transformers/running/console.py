"""Keeps transformers' logs and progress bars out of a command's output."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from types import ModuleType

from opdeck._utils.imports import require


def quiet_transformers() -> ModuleType:
    # transformers imports torchao if it is installed, which logs about its GPU libraries.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers = require("transformers", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def progress_on_a_terminal() -> Iterator[None]:
    """Brings transformers' bars back for a long load, unless the user has turned them off."""
    switches = require("transformers", "transformers").logging
    hub = require("huggingface_hub.constants", "transformers")
    if sys.stderr.isatty() and not hub.HF_HUB_DISABLE_PROGRESS_BARS:
        switches.enable_progress_bar()
    try:
        yield
    finally:
        switches.disable_progress_bar()
