"""A whole step of each fused optimizer, beside torch's, DeepSpeed's and a copy of its bytes."""

import argparse
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from opdeck import optim
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import kernel_of, require_close
from opdeck.bench.random_inputs import random_tensor
from opdeck.bench.results import OURS, Case, Goal
from opdeck.testing.timing import race

Shapes = Sequence[tuple[int, ...]]
MakeOptimizer = Callable[..., torch.optim.Optimizer]

_SMALL: Shapes = [(768,), (768,), (128, 128)] * 100
_LARGE: Shapes = [(1 << 24,)]
_FUSED, _DEEPSPEED, _COPY = "torch fused", "DeepSpeed's CPU kernel", "copy"


class _Kind(NamedTuple):
    op: str
    ours: MakeOptimizer
    torchs: MakeOptimizer | None
    deepspeeds: str | None  # its module and class
    moments: int
    settings: dict[str, float]


_KINDS = {
    "AdamW": _Kind(
        "adam",
        optim.FusedAdamW,
        torch.optim.AdamW,
        "adam.DeepSpeedCPUAdam",
        2,
        {"weight_decay": 0.01},
    ),
    "Lion": _Kind("lion", optim.FusedLion, None, "lion.DeepSpeedCPULion", 1, {}),
    "Adagrad": _Kind(
        "adagrad", optim.FusedAdagrad, torch.optim.Adagrad, "adagrad.DeepSpeedCPUAdagrad", 1, {}
    ),
    "LAMB": _Kind("lamb", optim.FusedLamb, None, None, 2, {}),
}


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    workloads = {"300 small tensors": _SMALL, "one tensor of 16M": _LARGE}
    for label, shapes in list(workloads.items())[: 1 if options.quick else None]:
        for name, kind in list(_KINDS.items())[: 1 if options.quick else None]:
            forms = [("fp32", torch.float32, 32)]
            if name == "AdamW":
                forms.append(("bf16", torch.bfloat16, 32))
            forms.append(("8-bit moments", torch.float32, 8))
            for form, dtype, bits in forms:
                has_peers = bits == 32
                with_deepspeed = has_peers and dtype is torch.float32 and not options.quick
                peers = _peers(kind, with_deepspeed) if has_peers else {}
                case = _measure(
                    f"{name}, {label}, {form}", kind, peers, shapes, dtype, bits, options.seconds
                )
                yield case
                if dtype is torch.float32:
                    yield from _goals(case, 2.5 if (name, shapes) == ("AdamW", _SMALL) else 1.0)


def _goals(case: Case, over_torch: float) -> Iterator[Goal]:
    ours = case.seconds[OURS]
    yield Goal(f"{case.name}: time over a copy's", ours / case.seconds[_COPY], 1.25, at_most=True)
    for peer, bound in ((_FUSED, over_torch), (_DEEPSPEED, 1.0)):
        if peer in case.seconds:
            yield Goal(f"{case.name}: speed-up on {peer}", case.seconds[peer] / ours, bound)


def _peers(kind: _Kind, with_deepspeed: bool) -> dict[str, MakeOptimizer]:
    peers: dict[str, MakeOptimizer] = (
        {_FUSED: partial(kind.torchs, fused=True)} if kind.torchs else {}
    )
    if (
        with_deepspeed
        and kind.deepspeeds
        and get_accelerator().device_type == "cpu"
        and importlib.util.find_spec("deepspeed")
    ):
        module, name = kind.deepspeeds.split(".")
        with contextlib.redirect_stdout(sys.stderr):
            peers[_DEEPSPEED] = getattr(importlib.import_module(f"deepspeed.ops.{module}"), name)
    return peers


def _measure(
    name: str,
    kind: _Kind,
    peers: dict[str, MakeOptimizer],
    shapes: Shapes,
    dtype: torch.dtype,
    bits: int,
    seconds: float,
) -> Case:
    start = [random_tensor(*shape, dtype=dtype) for shape in shapes]
    # DeepSpeed's Lion takes a zero for positive.
    grads = [(grad := torch.randn_like(value)).masked_fill(grad == 0, 1) for value in start]

    def started(make: MakeOptimizer) -> tuple[torch.optim.Optimizer, torch.Tensor]:
        params = [value.clone().requires_grad_() for value in start]
        with contextlib.redirect_stdout(sys.stderr):
            optimizer = make(params, **kind.settings)
        # At the usual rate, a wrong update would hide in the parameters' last digits.
        for rate in (0.5, 0.5, 1e-3) if bits == 32 else (0.5, 0.0):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 1e-3
        return optimizer, torch.cat([param.detach().flatten() for param in params])

    ours, result = started(partial(kind.ours, state_bits=bits))
    steps: dict[str, Callable[[], object]] = {OURS: ours.step}
    for label, make in peers.items():
        optimizer, expected = started(make)
        require_close(name, result, expected)
        steps[label] = optimizer.step
    if bits == 8 and kind.op != "lamb":  # a first step does not read the moments, but for LAMB's
        require_close(name, result, started(kind.ours)[1])
    steps[_COPY] = _copy_of(sum(map(torch.numel, start)), kind, dtype.itemsize, bits)
    return Case(name, race(steps, seconds), _COPY, {"kernel": kernel_of(kind.op)})


def _copy_of(values: int, kind: _Kind, size: int, bits: int) -> Callable[[], object]:
    """It reads and writes as many bytes in all as a step. LAMB reads all but the gradient twice."""
    state = kind.moments * (1 if bits == 8 else size)
    touched = values * (3 * size + 2 * state + (size + state) * (kind.op == "lamb"))
    source = random_tensor(touched // 8, dtype=torch.float32)
    return partial(torch.empty_like(source).copy_, source)
