"""What the suites of memory-bound, row-wise ops share: shapes, peers and the copy limit."""

import argparse
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.testing.timing import race

from .checks import kernel_of, require_close
from .random_inputs import random_tensor
from .results import OURS, Case, Goal, speedup_goals

SHAPES = ((512, 768), (4096, 1024), (8192, 4096))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
COPY = "copy_"


def inputs(options: argparse.Namespace) -> Iterator[tuple[str, Tensor]]:
    for rows, width in SHAPES[:1] if options.quick else SHAPES:
        for name, dtype in DTYPES.items():
            yield f"{rows}×{width} {name}", random_tensor(rows, width, dtype=dtype)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled for one shape, which is the peer at its best."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def against_torch(
    name: str,
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    args: Sequence[Tensor],
    seconds: float,
    op: str,
) -> Case:
    """Races `ours` with eager and compiled `theirs`, and with a copy of the first argument."""
    require_close(name, ours(*args), theirs(*(arg.float() for arg in args)))
    fused, target = compiled(theirs), torch.empty_like(args[0])
    contenders = {
        OURS: lambda: ours(*args),
        "eager": lambda: theirs(*args),
        "compiled": lambda: fused(*args),
        COPY: lambda: target.copy_(args[0]),
    }
    return Case(name, race(contenders, seconds), COPY, {"kernel": kernel_of(op)})


def goals(name: str, cases: Sequence[Case], mean: float, worst: float | None) -> Iterator[Goal]:
    """On a CPU the targets are the given speed-ups; elsewhere, bandwidth and never being behind."""
    if get_accelerator().device_name() == "cpu":
        yield from speedup_goals(name, cases, mean, worst)
        return
    share = min(case.seconds[COPY] / case.seconds[OURS] for case in cases)
    yield Goal(f"{name}: share of copy bandwidth, worst case", share, 0.85)
    ratio = min(case.seconds["compiled"] / case.seconds[OURS] for case in cases)
    yield Goal(f"{name}: against compiled torch, worst case", ratio, 1.0)
