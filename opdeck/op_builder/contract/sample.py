"""A call on which an operator's kernels are checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class Sample:
    """One call of an operator, on CPU tensors.

    By default each value of the results (the outputs, then the arguments written in place) must
    match the reference run in float64, to one unit in its last place plus what fp32 may lose at
    that value's own scale.

    - `oracle(*args)` gives the expected outputs instead. It may change its arguments.
    - `exact` demands the reference's own results, bit for bit.
    - `check(args, results)` makes further assertions.
    - `atol` is added to the tolerance. A tensor is for the first result, to which it broadcasts.
    - `outside_rtol` is a further share of each value's scale, for kernels other than opdeck's own.
    """

    operator: str
    args: tuple[Any, ...]
    label: str = ""
    oracle: Callable[..., Any] | None = None
    exact: bool = False
    check: Callable[[tuple[Any, ...], list[torch.Tensor]], None] | None = None
    atol: float | torch.Tensor = 0.0
    outside_rtol: float = 0.0


class _HasSamples(Protocol):
    def samplers(self) -> Sequence[Callable[[torch.Generator, bool], Iterable[Sample]]]: ...


def samples_of(builder: _HasSamples, quick: bool = False) -> Iterator[Sample]:
    """An op's samples, with the same values and in the same order each time."""
    for samples in builder.samplers():
        yield from samples(torch.Generator().manual_seed(0), quick)  # the global one is the user's
