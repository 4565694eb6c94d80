"""A whole step of FusedAdamW, beside torch's fused AdamW."""

import argparse
from collections.abc import Iterator, Sequence

import torch

from opdeck.bench import _rowwise
from opdeck.bench._timing import race
from opdeck.bench.results import OURS, Case, Goal
from opdeck.optim import FusedAdamW

Shapes = Sequence[tuple[int, ...]]

_SMALL: Shapes = [(768,), (768,), (128, 128)] * 100
_LARGE: Shapes = [(1 << 24,)]
_FUSED = "torch fused"
# Both sides wait for the same memory on the large tensor, so level means within the noise.
_LEVEL = 0.95


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    workloads = (("300 small tensors", _SMALL, 2.5), ("one tensor of 16M", _LARGE, _LEVEL))
    for label, shapes, bound in workloads[:1] if options.quick else workloads:
        for name, dtype in _rowwise.DTYPES.items():
            case = _measure(f"AdamW, {label}, {name}", shapes, dtype, options.seconds)
            yield case
            if dtype is torch.float32:
                speedup = case.seconds[_FUSED] / case.seconds[OURS]
                yield Goal(f"{case.name}: speed-up on {_FUSED}", speedup, bound)


def _measure(name: str, shapes: Shapes, dtype: torch.dtype, seconds: float) -> Case:
    start = [_rowwise.random(*shape, dtype=dtype) for shape in shapes]
    grads = [torch.randn_like(value) for value in start]

    def parameters() -> list[torch.Tensor]:
        params = [value.clone().requires_grad_() for value in start]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()
        return params

    optimizers = {
        OURS: FusedAdamW(parameters()),
        _FUSED: torch.optim.AdamW(parameters(), fused=True),
    }
    # At the usual rate, a wrong update would hide in the parameters' last digits.
    results = []
    for optimizer in optimizers.values():
        group = optimizer.param_groups[0]
        for rate in (0.5, 0.5, 1e-3):
            group["lr"] = rate
            optimizer.step()
        results.append(torch.cat([param.detach().flatten() for param in group["params"]]))
    _rowwise.require_close(name, *results)
    times = race({label: optimizer.step for label, optimizer in optimizers.items()}, seconds)
    return Case(name, times, figures={"kernel": _rowwise.kernel_of("adam")})
