"""`opdeck bench embedding --train`: whole steps, beside FBGEMM and torch's sparse bags."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import kernel_of, require_close
from opdeck.bench.random_inputs import random_tensor
from opdeck.bench.results import OURS, Case, Goal, speedup_goals
from opdeck.nn import TrainableEmbeddingBags
from opdeck.testing.timing import race

from .requests import Request, Shape, requests_for

_RULES = {"sgd": "EXACT_SGD", "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD"}
_TYPES = {"fp32": torch.float32, "fp16": torch.float16}
_ZIPF, _RATE = 1.05, 0.05

Step = Callable[[Request, Tensor], None]  # the tensor is the output's gradient


def run(
    shapes: Sequence[Shape], options: argparse.Namespace, *, is_standard: bool
) -> Iterator[Case | Goal]:
    if not set(precisions := options.precision or _TYPES) <= set(_TYPES):
        raise ValueError("tables train in fp32 or fp16")
    if is_standard and not options.quick:
        shapes = [replace(shape, zipf=zipf) for shape in shapes for zipf in (0.0, _ZIPF)]
    cases = []
    for shape in shapes:
        requests = requests_for(shape)
        for precision, rule in itertools.product(precisions, _RULES):
            cases.append(_measure(shape, precision, rule, requests, options))
            yield cases[-1]
    if is_standard and not (options.quick or options.precision):
        yield from speedup_goals("embedding training", cases, 3.0, 1.3)
        yield from _scaling(replace(shapes[2], batch=256), options.seconds)


def _ours(shape: Shape, precision: str, rule: str, device: torch.device) -> TrainableEmbeddingBags:
    tables = [(shape.rows, shape.width)] * shape.tables
    return TrainableEmbeddingBags(
        tables,
        optimizer=rule,
        device=device,
        lr=_RATE,
        pooling=shape.pooling,
        dtype=_TYPES[precision],
    )


def _fbgemm(ours: TrainableEmbeddingBags, precision: str, rule: str) -> Any:
    """With its default bounds checks and stochastic rounding."""
    fbgemm = require("fbgemm_gpu.split_table_batched_embeddings_ops_training", "bench")
    kinds = ("HOST", "CPU") if ours.steps.is_cpu else ("DEVICE", "CUDA")
    place = fbgemm.EmbeddingLocation[kinds[0]], fbgemm.ComputeDevice[kinds[1]]
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *place) for table in ours.weights],
        weights_precision=fbgemm.SparseType(precision),
        optimizer=fbgemm.OptimType[_RULES[rule]],
        learning_rate=_RATE,
        pooling_mode=fbgemm.PoolingMode[ours.pooling.upper()],
    )
    for theirs, table in zip(peer.split_embedding_weights(), ours.weights, strict=True):
        theirs.detach().copy_(table.detach())
    return peer


def _torch_step(ours: TrainableEmbeddingBags, shape: Shape) -> Step:
    copy = torch.nn.EmbeddingBag.from_pretrained
    bags = [copy(table.detach().clone(), False, mode="sum", sparse=True) for table in ours.weights]
    optimizer = torch.optim.SGD([bag.weight for bag in bags], _RATE)

    def step(request: Request, grad: Tensor) -> None:
        rows = request[0].view(shape.tables, shape.batch, shape.bag_size)
        torch.cat([bag(own) for bag, own in zip(bags, rows, strict=True)], 1).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _step_of(module: torch.nn.Module) -> Step:
    return lambda request, grad: module(*request).backward(grad)


def _rotating(step: Step, requests: list[Request], grad: Tensor) -> Callable[[], None]:
    rotation = itertools.cycle(requests)

    def next_step() -> None:
        with torch.enable_grad():
            step(next(rotation), grad)

    return next_step


def _measure(
    shape: Shape, precision: str, rule: str, requests: list[Request], options: argparse.Namespace
) -> Case:
    name = f"{rule} {precision} {shape}"
    ours = _ours(shape, precision, rule, requests[0][0].device)
    steps = {OURS: _step_of(ours)}
    grad = random_tensor(*ours(*requests[0]).shape, dtype=torch.float32)
    if not options.no_peer:
        peer = _fbgemm(ours, precision, rule)
        steps["FBGEMM"] = _step_of(peer)
        for step in steps.values():
            _rotating(step, requests, grad)()
        for table, expected in zip(ours.weights, peer.split_embedding_weights(), strict=True):
            require_close(name, table.detach(), expected)
    if (rule, precision, shape.pooling, shape.weighted) == ("sgd", "fp32", "sum", False):
        steps["EmbeddingBag(sparse=True)"] = _torch_step(ours, shape)
    times = race({n: _rotating(step, requests, grad) for n, step in steps.items()}, options.seconds)
    return Case(name, times, figures={"kernel": kernel_of("embedding_training")})


def _scaling(base: Shape, seconds: float) -> Iterator[Case | Goal]:
    larger = {
        "rows": (replace(base, rows=10 * base.rows), 2),
        "lookups": (replace(base, batch=10 * base.batch), 12),
    }
    shapes = {f"{OURS}, 10× the {what}": shape for what, (shape, _) in larger.items()}
    steps = {}
    for name, shape in {OURS: base, **shapes}.items():
        requests = requests_for(shape)
        ours = _ours(shape, "fp16", "rowwise_adagrad", requests[0][0].device)
        grad = random_tensor(shape.batch, shape.tables * shape.width, dtype=torch.float32)
        steps[name] = _rotating(_step_of(ours), requests, grad)
    times = race(steps, seconds)
    extra = {f"MiB for {name}": _extra_bytes(step) / 2**20 for name, step in steps.items()}
    yield Case(f"rowwise_adagrad fp16 {base}", times, figures=extra)
    for what, (_, bound) in larger.items():
        growth = times[f"{OURS}, 10× the {what}"] / times[OURS]
        yield Goal(f"embedding training: time for 10× the {what}", growth, bound, at_most=True)


def _extra_bytes(step: Callable[[], None]) -> float:
    if not (accelerator := get_accelerator()).supports("peak_memory"):
        return math.nan
    accelerator.empty_cache()  # what the allocator kept would hide the step's needs
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    step()
    return accelerator.max_memory_allocated() - before
