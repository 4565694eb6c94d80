"""Quantized linear layers at a 7B model's shapes, beside torch's bf16 and packed int8 products."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.torch_internals import dispatch_key, has_kernel, packed_product
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import kernel_of
from opdeck.bench.random_inputs import random_tensor
from opdeck.bench.results import Case, Goal
from opdeck.nn import QuantizedWeight
from opdeck.testing.timing import race

_DTYPE = torch.bfloat16
_LAYERS = 8  # so that a device's cache does not hold them
_PACKED_ROWS = 16  # torch's packed product is made for few

Product = Callable[[Tensor], Tensor]


@torch.no_grad()
def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    for shape in [(512, 512)] if options.quick else [(4096, 4096), (14336, 4096)]:
        products = _products(random_tensor(*shape, dtype=_DTYPE))
        for inputs in (1,) if options.quick else (1, 16, 512):
            name = f"{inputs} × {shape[1]} to {shape[0]}"
            x = random_tensor(inputs, shape[1], dtype=_DTYPE)
            calls = {
                label: _checked(label, layers, x, products["bf16"][0](x))
                for label, layers in products.items()
                if label != "torch int8" or inputs <= _PACKED_ROWS
            }
            times = {label: t / _LAYERS for label, t in race(calls, options.seconds).items()}
            yield Case(name, times, figures={"kernel": kernel_of("linear")})
            peer = min(seconds for label, seconds in times.items() if "opdeck" not in label)
            if inputs == 1:
                for label in ("opdeck int8", "opdeck int4"):
                    yield Goal(f"{name}: {label} against the faster peer", peer / times[label], 1.0)


def _products(floats: Tensor) -> dict[str, list[Product]]:
    def layers(weight: Tensor, product: Callable[..., Tensor]) -> list[Product]:
        return [partial(product, weight=weight.clone()) for _ in range(_LAYERS)]

    products = {
        f"opdeck int{bits}": layers(
            QuantizedWeight.from_float(floats, bits), lambda x, weight: weight.linear(x)
        )
        for bits in (8, 4)
    }
    products["bf16"] = layers(floats, F.linear)
    if has_kernel("aten::_weight_int8pack_mm", dispatch_key(floats.device.type)):
        scales = floats.abs().amax(1) / 127
        codes = (floats.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        products["torch int8"] = layers(
            codes, lambda x, weight: packed_product(8, x, weight, scales)
        )
    return products


def _checked(
    label: str, layers: list[Product], x: Tensor, expected: Tensor
) -> Callable[[], object]:
    """Every layer in turn. A GPU replays them from a graph, as decoding does."""
    error = (layers[0](x) - expected).float().norm() / expected.float().norm()
    if not error <= (0.1 if "int4" in label else 0.02):
        raise RuntimeError(f"{label} is off by {error:.1%}")

    def call() -> object:
        return [layer(x) for layer in layers]

    accelerator = get_accelerator()
    if x.is_cpu or not accelerator.supports("graphs"):
        return call
    with accelerator.capture_to_graph(graph := accelerator.create_graph()):
        call()
    return partial(accelerator.replay_graph, graph)
