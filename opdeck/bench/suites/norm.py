"""Layer norm and RMS norm, beside eager and compiled torch."""

import argparse
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.torch_internals import retaining_compiled_graphs
from opdeck.bench import rowwise
from opdeck.bench.checks import kernel_of, require_close
from opdeck.bench.random_inputs import random_tensor
from opdeck.bench.results import OURS, Case, Goal
from opdeck.bench.rowwise import COPY
from opdeck.ops import layer_norm, rms_norm
from opdeck.testing.timing import race


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    for name, measure, mean, worst in (
        ("layer norm", _layer_norm, 2.0, 1.1),
        ("RMS norm", _rms_norm, 2.0, 1.1),
        ("layer norm backward", _backward, 1.5, None),
    ):
        cases = []
        for label, x in rowwise.inputs(options):
            cases.append(measure(f"{name} {label}", x, options.seconds))
            yield cases[-1]
        yield from rowwise.goals(name, cases, mean, worst)
    yield from _one_row(options.seconds)


def _torch_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _with_parameters(x: Tensor, count: int) -> list[Tensor]:
    return [x, *(random_tensor(x.shape[-1], dtype=x.dtype) for _ in range(count))]


def _layer_norm(name: str, x: Tensor, seconds: float) -> Case:
    args = _with_parameters(x, 2)
    return rowwise.against_torch(name, layer_norm, _torch_layer_norm, args, seconds, "norm")


def _rms_norm(name: str, x: Tensor, seconds: float) -> Case:
    args = _with_parameters(x, 1)
    return rowwise.against_torch(name, rms_norm, _torch_rms_norm, args, seconds, "norm")


def _backward(name: str, x: Tensor, seconds: float) -> Case:
    leaves = [tensor.requires_grad_() for tensor in _with_parameters(x, 2)]
    grad = random_tensor(*x.shape, dtype=x.dtype)

    def backward_of(forward: Callable[..., Tensor], args: list[Tensor]) -> Callable[[], tuple]:
        y = forward(*args)
        return lambda: torch.autograd.grad(y, args, grad.to(y.dtype), retain_graph=True)

    with retaining_compiled_graphs():
        ours = backward_of(layer_norm, leaves)
        expected = backward_of(_torch_layer_norm, [leaf.float() for leaf in leaves])()
        for actual, value in zip(ours(), expected, strict=True):
            require_close(name, actual, value)
        # Backward reads two tensors and writes one: as many bytes as a copy of one and a half.
        source = random_tensor(x.numel() * 3 // 2, dtype=x.dtype)
        target = torch.empty_like(source)
        contenders = {
            OURS: ours,
            "eager": backward_of(_torch_layer_norm, leaves),
            "compiled": backward_of(rowwise.compiled(_torch_layer_norm), leaves),
            COPY: lambda: target.copy_(source),
        }
        return Case(name, race(contenders, seconds), COPY, {"kernel": kernel_of("norm")})


def _one_row(seconds: float) -> Iterator[Case | Goal]:
    name = "layer norm 1×768 fp32"
    x, weight, bias = _with_parameters(random_tensor(1, 768, dtype=torch.float32), 2)
    contenders = {
        OURS: lambda: layer_norm(x, weight, bias),
        "eager": lambda: F.layer_norm(x, (768,), weight, bias),
    }
    require_close(name, contenders[OURS](), contenders["eager"]())
    times = race(contenders, seconds)
    yield Case(name, times)
    yield Goal(f"{name}: speed-up", times["eager"] / times[OURS], 1.0)
