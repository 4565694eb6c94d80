"""The result of an experiment on a model's code, which stands until that code changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from opdeck._utils import torch_internals as internals
from opdeck._utils.errors import is_interruption

from .formula import is_formula
from .guard import Guard
from .trace import ForeignCode, Trace, unrecorded

Recording = Callable[[], AbstractContextManager[None]]


class Verdict:
    """`experiment(recording)` runs the code under test within `with recording():`.

    It runs outside the caller's modes, and fails where it would have run outside code. With
    `admits_formulas`, that may run if it is a formula.
    """

    def __init__(
        self,
        experiment: Callable[[Recording], bool],
        root: nn.Module | None = None,
        *,
        admits_formulas: bool = False,
    ) -> None:
        trace, admits = Trace(), is_formula if admits_formulas else None
        try:
            with unrecorded(), internals.without_modes(), torch.no_grad():
                self.passed = experiment(partial(trace.recording, strict=True, admits=admits))
        except ForeignCode:
            self.passed = False
        except Exception as error:
            if is_interruption(error):
                raise
            self.passed = False  # whatever the code computes, it is not what was expected
        with unrecorded():
            self.guard = Guard(trace, root, tensors=False)
        if self.guard.objection is not None:
            self.passed = False
        trace.count_as_run()
