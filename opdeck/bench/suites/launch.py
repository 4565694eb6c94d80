"""The host's time for a GPU call, up to the driver's launch. It needs Triton, and no GPU."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from opdeck.accelerator import get_accelerator, set_accelerator
from opdeck.backends.cpu import CPUAccelerator
from opdeck.bench.results import OURS, Case, Goal
from opdeck.nn import QuantizedLinear
from opdeck.op_builder.gpu.ahead_of_time import Architecture, launching_nothing
from opdeck.ops import layer_norm
from opdeck.optim import FusedAdamW
from opdeck.testing.timing import race

_WIDTH, _TENSORS = 768, 300


class _AsOnAGPU(CPUAccelerator):
    name = "launch"
    technologies = ("triton", "reference")


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    real, as_on_a_gpu = get_accelerator(), _AsOnAGPU()
    builders = map(as_on_a_gpu.create_op_builder, ("norm", "linear", "adam"))
    results: list[Case | Goal] = []
    set_accelerator(as_on_a_gpu)
    try:
        with launching_nothing(Architecture.parse("cuda:90"), *builders) as launches:
            for name, call, bound in list(_calls())[: 1 if options.quick else None]:
                with torch.no_grad():
                    seconds = race({OURS: call}, options.seconds)
                    launches.clear()
                    call()
                if not launches:
                    raise RuntimeError(f"{name} reached no Triton kernel")
                results.append(Case(name, seconds, figures={"launches": len(launches)}))
                results.append(Goal(f"{name}, µs", 1e6 * seconds[OURS], bound, at_most=True))
    finally:
        set_accelerator(real)
    yield from results


def _calls() -> Iterator[tuple[str, Callable[[], object], float]]:
    x, weight, bias = torch.randn(1, _WIDTH), torch.randn(_WIDTH), torch.randn(_WIDTH)
    yield "layer norm", partial(layer_norm, x, weight, bias), 25
    for bits, dtype in ((4, torch.bfloat16), (8, torch.bfloat16), (8, torch.float32)):
        layer = QuantizedLinear(_WIDTH, _WIDTH, bits=bits, dtype=dtype)
        yield (
            f"int{bits} linear, {str(dtype).removeprefix('torch.')}",
            partial(layer, x.to(dtype)),
            30,
        )
    params = [torch.nn.Parameter(torch.randn(64, 64)) for _ in range(_TENSORS)]
    for param in params:
        param.grad = torch.randn_like(param)
    yield f"AdamW, {_TENSORS} tensors", FusedAdamW(params).step, 1000
