"""The result of an experiment on a model's code, which stands until that code changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from opdeck._utils import torch_internals as internals
from opdeck._utils.errors import is_interruption

from .guard import Guard
from .trace import ForeignCode, Trace

Recording = Callable[[], AbstractContextManager[None]]


class Verdict:
    """`experiment(recording)` runs the code under test within `with recording():`.

    It runs outside the caller's modes, and fails where it would have run foreign code.
    """

    def __init__(
        self, experiment: Callable[[Recording], bool], root: nn.Module | None = None
    ) -> None:
        trace = Trace()
        try:
            with internals.without_modes(), torch.no_grad():
                self.passed = experiment(partial(trace.recording, strict=True))
        except ForeignCode:
            self.passed = False
        except Exception as error:
            if is_interruption(error):
                raise
            self.passed = False  # whatever the code computes, it is not what was expected
        self.guard = Guard(trace, root, tensors=False)
        trace.count_as_run()
