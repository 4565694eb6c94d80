"""Fuses a LoRA adapter's steps into one call, and joins the adapters that share an input."""

from collections.abc import Hashable

import torch

from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.low_rank.operators import LowRankBuilder, add_low_rank, thin_linear

from .dataflow import Dataflow
from .projections import can_be_columns, joinable_runs, move_into_columns, takes_any_strides
from .values import ALIGNMENT, Node, Value

aten = torch.ops.aten


def fuse_adapters(graph: Dataflow) -> None:
    if graph.device.type != "cpu" or not any(graph.calls(thin_linear.overload)):
        return
    if has_kernel(LowRankBuilder, "add_low_rank", "cpu"):
        for add in graph.calls(aten.add.Tensor):
            _fuse(graph, add)
        _join_all(graph)


def _fuse(graph: Dataflow, add: Node) -> None:
    """Fuses `y + up(down(x)) * scale`, if `add` is the end of that."""
    y, change = add.args
    scaled = graph.source(change, aten.mul.Tensor, aten.mul.Scalar)
    up = scaled and graph.source(scaled.args[0], thin_linear.overload)
    down = up and graph.source(up.args[0], thin_linear.overload)
    if not (scaled and up and down and isinstance(y, Value)) or add.kwargs.get("alpha", 1) != 1:
        return
    parts, scale, result = [down, up, scaled, add], scaled.args[1], add.outputs[0]
    if result.dtype is not y.dtype:  # an fp32 adapter on a narrower layer
        cast = next(iter(result.buffer.readers), None)
        if cast is None or cast.operator is not aten._to_copy.default:
            return
        if graph.source(cast.args[0], aten.add.Tensor) is not add:
            return
        parts, result = [*parts, cast], cast.outputs[0]
    is_alike = result.dtype is y.dtype and result.shape == y.shape == change.shape
    is_float = y.dtype.is_floating_point and max(y.dtype.itemsize, change.dtype.itemsize) <= 4
    if is_alike and is_float and result.is_contiguous and _is_exact(scale, change.dtype):
        args = [[y], down.args[0], [down.args[1]], [up.args[1]], [float(scale)]]
        graph.fuse(parts, add_low_rank.overload, args, result)


def _is_exact(scale: object, dtype: torch.dtype) -> bool:
    """For a narrower type, some of torch's kernels round a number to it and some do not."""
    if not isinstance(scale, (int, float)):
        return False
    return dtype is torch.float32 or torch.tensor(scale, dtype=dtype, device="cpu").item() == scale


def _join_all(graph: Dataflow) -> None:
    keys: dict[Node, Hashable] = {}
    for node in graph.calls(add_low_rank.overload):
        result = node.outputs[0]
        is_as_it_was = result.numel == result.shape[-1] and not _overhang(result)
        if len(node.args[0]) > 1 or not can_be_columns(result):
            continue
        if is_as_it_was or takes_any_strides(result):
            keys[node] = node.args[1], result.dtype
    for run in joinable_runs(graph, keys):
        _join(graph, run)


def _overhang(result: Value) -> int:
    """The bytes by which a row would move the columns after it off their alignment."""
    return result.shape[-1] * result.dtype.itemsize % ALIGNMENT


def _join(graph: Dataflow, run: list[Node]) -> None:
    first = run[0].at
    run = sorted(run, key=lambda node: _overhang(node.outputs[0]))
    results = [node.outputs[0] for node in run]
    width = sum(result.shape[-1] for result in results)
    joined = Value.new((*results[0].shape[:-1], width), results[0].dtype)
    ys, downs, ups, scales = ([node.args[at][0] for node in run] for at in (0, 2, 3, 4))
    args = [ys, run[0].args[1], downs, ups, scales]
    graph.replace(run, Node(add_low_rank.overload, args, {}, [joined]), first)
    move_into_columns(graph, results, joined)
