"""Table-batched embedding lookups, beside FBGEMM on the same tables.

With no options it runs the standard cases and checks their targets. Any option runs that one shape
instead, in each precision.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from torch import Tensor

from opdeck._utils.argument_types import non_negative_float
from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import kernel_of, require_close
from opdeck.bench.embeddings import training
from opdeck.bench.embeddings.requests import Request, Shape, requests_for
from opdeck.bench.results import OURS, Case, Goal, speedup_goals
from opdeck.nn import TableBatchedEmbedding
from opdeck.testing.timing import race

_PRECISIONS = {"int8": 8, "int4": 4, "int2": 2, "fp16": 16, "fp32": 32}
_STANDARD_PRECISIONS = ("int8", "int4", "int2", "fp16")
_PEER = "FBGEMM"
_STANDARD_SHAPES = (Shape(26, 10_000, 64, 64, 1), Shape(8), Shape(32))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, meaning in (
        ("tables", "number of tables"),
        ("rows", "rows in a table"),
        ("width", "values in a row"),
        ("batch", "bags for each table"),
        ("bag_size", "indices in a bag"),
    ):
        text = f"{meaning} (default: {getattr(Shape, name)})"
        parser.add_argument(f"--{name.replace('_', '-')}", type=_count, help=text)
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=_PRECISIONS,
        help="the tables' precisions (default: all but fp32)",
    )
    parser.add_argument(
        "--pooling",
        choices=("sum", "mean", "none"),
        help="how a bag's rows are combined (default: sum)",
    )
    parser.add_argument(
        "--weighted", action="store_true", default=None, help="use per-sample weights"
    )
    parser.add_argument(
        "--zipf",
        type=non_negative_float,
        help="the n-th commonest row has weight n**-ZIPF (default: 0)",
    )
    parser.add_argument("--train", action="store_true", help="time forward, backward and update")
    parser.add_argument("--no-peer", action="store_true", help="measure without FBGEMM")


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    given = {f.name: v for f in fields(Shape) if (v := getattr(options, f.name)) is not None}
    shapes = _STANDARD_SHAPES[:1] if options.quick else _STANDARD_SHAPES
    if options.train:
        own = [Shape(**given)] if given else shapes
        yield from training.run(own, options, is_standard=not given)
        return
    precisions = options.precision or _STANDARD_PRECISIONS[: 1 if options.quick else None]
    cases = []
    for shape in [Shape(**given)] if given else shapes:
        requests = requests_for(shape)
        for precision in precisions:
            cases.append(_measure(shape, precision, requests, options))
            yield cases[-1]
    if not (given or options.precision or options.quick):
        yield from speedup_goals("embedding", cases, 1.5, 1.1)
        yield from _scaling(options.seconds)


def _count(text: str) -> int:
    if not 0 < (value := int(text)) < 2**31:
        raise argparse.ArgumentTypeError(f"{text} is not from 1 to 2**31 - 1")
    return value


def _random_module(shape: Shape, precision: str) -> TableBatchedEmbedding:
    tables = [(shape.rows, shape.width, _PRECISIONS[precision])] * shape.tables
    device = get_accelerator().current_device_name()
    return TableBatchedEmbedding(tables, pooling=shape.pooling, device=device).fill_random()


def _fbgemm_copy(ours: TableBatchedEmbedding, precision: str) -> Callable[..., Tensor]:
    """With its default bounds checks, which like ours cover indices and offsets."""
    fbgemm = require("fbgemm_gpu.split_table_batched_embeddings_ops_inference", "bench")
    _, width, bits = ours.tables[0]
    if width * bits % 8:
        raise RuntimeError(f"FBGEMM has no {precision} rows of width {width}: pass --no-peer")
    place = fbgemm.EmbeddingLocation["HOST" if ours.weights.is_cpu else "DEVICE"]
    peer = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", t.rows, t.width, fbgemm.SparseType(precision), place) for t in ours.tables],
        device=ours.weights.device,
        pooling_mode=fbgemm.PoolingMode[ours.pooling.upper()],
        output_dtype=fbgemm.SparseType.FP32,
    )
    peer.initialize_weights()
    for number, (rows, _) in enumerate(peer.split_embedding_weights(split_scale_shifts=False)):
        rows[:, : ours.tables[number].row_bytes] = ours.quantized_rows(number)
    return peer


def _rotating(module: Callable[..., Tensor], requests: list[Request]) -> Callable[[], Tensor]:
    rotation = itertools.cycle(requests)
    return lambda: module(*next(rotation))


def _measure(
    shape: Shape, precision: str, requests: list[Request], options: argparse.Namespace
) -> Case:
    name = f"{precision} {shape}"
    ours = _random_module(shape, precision)
    output = ours(*requests[0])
    contenders = {OURS: _rotating(ours, requests)}
    if not options.no_peer:
        peer = _fbgemm_copy(ours, precision)
        require_close(name, output, peer(*requests[0]))
        contenders[_PEER] = _rotating(peer, requests)
    seconds = race(contenders, options.seconds)
    moved = shape.lookups * ours.tables[0].row_bytes + output.nbytes
    figures: dict[str, float | str] = {
        "M lookups/s": shape.lookups / seconds[OURS] / 1e6,
        "GB/s": moved / seconds[OURS] / 1e9,
        "kernel": kernel_of("embedding"),
    }
    return Case(name, seconds, figures=figures)


def _scaling(seconds: float) -> Iterator[Case | Goal]:
    base = Shape(batch=256)
    module = _random_module(base, "int8")
    shapes = {
        OURS: base,
        f"{OURS}, 10× the batch": replace(base, batch=10 * base.batch),
        f"{OURS}, 10× the bag size": replace(base, bag_size=10 * base.bag_size),
    }
    times = race({n: _rotating(module, requests_for(s)) for n, s in shapes.items()}, seconds)
    yield Case(f"int8 {base}", times)
    for name in list(shapes)[1:]:
        growth = name.removeprefix(f"{OURS}, ")
        yield Goal(f"embedding: time for {growth}", times[name] / times[OURS], 12, at_most=True)
