"""Runs an experiment on a model's code once, and keeps the result until that code changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from opdeck._utils import torch_internals as internals
from opdeck._utils.errors import is_interruption

from .guard import Guard
from .straight_line import is_straight_line
from .trace import Trace, UnsupportedCode, unrecorded

Recording = Callable[[], AbstractContextManager[None]]


class GuardedCheck:
    """Whether an experiment `passed`, which stays valid while `guard` holds.

    `experiment(recording)` runs the code under test within `with recording():`, and returns whether
    that behaved as expected. It runs without gradients and outside the caller's modes.

    The check fails if the experiment raises, or is about to run user code, so a user's patch never
    notices it. With `admits_straight_line`, user functions without a branch or a side effect may
    run. The guard also watches what the code can read of `root`.
    """

    def __init__(
        self,
        experiment: Callable[[Recording], bool],
        root: nn.Module | None = None,
        *,
        admits_straight_line: bool = False,
    ) -> None:
        trace, admits = Trace(), is_straight_line if admits_straight_line else None
        try:
            with unrecorded(), internals.without_modes(), torch.no_grad():
                self.passed = experiment(partial(trace.recording, strict=True, admits=admits))
        except UnsupportedCode:
            self.passed = False
        except Exception as error:
            if is_interruption(error):
                raise
            self.passed = False  # whatever the code computes, it is not what was expected
        with unrecorded():
            self.guard = Guard(trace, root, tensors=False)
        if self.guard.obstacle is not None:
            self.passed = False
        trace.count_as_run()
