"""A call on which an operator's kernels are checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class Sample:
    """One call of an operator, on CPU tensors, on which its kernels are checked.

    An op's `samples(generator, quick)` function yields these, and draws their values from
    `generator`. By default each value of the results must match the reference in float64, within a
    tolerance for rounding. The results are the outputs, followed by the arguments that are mutated.

    Args:
        operator: The operator's name.
        args: All of its arguments.
        label: The sample's name in an error message.
        oracle: `oracle(*args)` returns the expected outputs, in place of the float64 reference. It
            may mutate its arguments.
        exact: Require the reference's own results, bit for bit.
        check: `check(args, results)` makes further assertions.
        atol: An absolute tolerance to add. A tensor applies to the first result only, and
            broadcasts to it.
        outside_rtol: A relative tolerance to add for kernels other than opdeck's own.
    """

    operator: str
    args: tuple[Any, ...]
    label: str = ""
    oracle: Callable[..., Any] | None = None
    exact: bool = False
    check: Callable[[tuple[Any, ...], list[torch.Tensor]], None] | None = None
    atol: float | torch.Tensor = 0.0
    outside_rtol: float = 0.0


Sampler = Callable[[torch.Generator, bool], Iterable[Sample]]  # an op's `samples` function


class _HasSamples(Protocol):
    def samplers(self) -> Sequence[Sampler]: ...


def samples_of(builder: _HasSamples, quick: bool = False) -> Iterator[Sample]:
    """Yield the samples of a builder's op, with the same values and in the same order each time.

    With `quick`, they are the few that a kernel must pass before its first use.
    """
    for samples in builder.samplers():
        yield from samples(torch.Generator().manual_seed(0), quick)  # leaves the global RNG alone
