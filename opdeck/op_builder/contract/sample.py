"""A call on which an operator's kernels are checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Sample:
    """One call of an operator, on CPU tensors.

    By default the results (the outputs, then the arguments written in place) must match the
    reference run in float64, to one unit in their last place plus fp32's accumulation error.

    - `oracle(*args)` gives the expected outputs instead. It may change its arguments.
    - `exact` demands the reference's own results, bit for bit.
    - `check(args, results)` makes further assertions.
    - `atol` is added to the tolerance, for results that cancel to nearly nothing.
    """

    operator: str
    args: tuple[Any, ...]
    label: str = ""
    oracle: Callable[..., Any] | None = None
    exact: bool = False
    check: Callable[[tuple[Any, ...], list[torch.Tensor]], None] | None = None
    atol: float = 0.0
