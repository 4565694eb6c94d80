"""Fuses a rotary embedding into one call, in each of the forms that models write it in."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.rotary.operators import RotaryBuilder, rotate_pairs

from .dataflow import Dataflow
from .values import Node, Value

aten = torch.ops.aten
_ADD, _SUB, _MUL, _NEG = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.neg.default
_CAT, _STACK = aten.cat.default, aten.stack.default


class _Rotation(NamedTuple):
    parts: list[Node]
    result: Value
    x: Value
    cos: Value
    sin: Value
    reads_neighbours: bool
    writes_neighbours: bool


def fuse_rotations(graph: Dataflow) -> None:
    for node in graph.calls(_ADD, _CAT, _STACK):
        matches = _of_whole_heads if node.operator is _ADD else _of_each_half
        if rotation := next(matches(graph, node), None):
            width, whole = rotation.x.shape[-1], _with_the_rest(graph, rotation)
            if not (whole and _fuse(graph, whole, width)):
                _fuse(graph, rotation, width)


def _of_whole_heads(graph: Dataflow, total: Node) -> Iterator[_Rotation]:
    """`x * cos + join(-second, first) * sin`."""
    for straight, crossed in _products(graph, total):
        for turned, sin in _either_way(crossed):
            join = graph.source(turned, _CAT) or graph.source(turned, _STACK, reshaped=True)
            if join is None or (pair := _joined_pair(join)) is None:
                continue
            negation = graph.source(pair[0], _NEG)
            if negation is None or (whole := _whole(pair[1], negation.args[0])) is None:
                continue
            (x, neighbours), result = whole, total.outputs[0]
            if (
                neighbours != (join.operator is _STACK)
                or not x.shape == turned.shape == result.shape
            ):
                continue
            for factor, cos in _either_way(straight):
                if factor.is_same(x) and cos.shape[-1] == sin.shape[-1] == x.shape[-1]:
                    parts = [total, straight, crossed, join, negation]
                    yield _Rotation(parts, result, x, cos, sin, neighbours, neighbours)


def _of_each_half(graph: Dataflow, join: Node) -> Iterator[_Rotation]:
    """`join(first * cos - second * sin, second * cos + first * sin)`."""
    if (pair := _joined_pair(join)) is None:
        return
    difference, total = graph.source(pair[0], _SUB), graph.source(pair[1], _ADD)
    if difference is None or total is None or not join.outputs[0].is_contiguous:
        return
    if (terms := next(_products(graph, difference), None)) is None:
        return
    for first, cos in _either_way(terms[0]):
        for second, sin in _either_way(terms[1]):
            whole = _whole(first, second)
            is_full = cos.shape[-1:] == sin.shape[-1:] == first.shape[-1:]
            if whole is None or not is_full or first.shape != pair[0].shape:
                continue
            for straight, crossed in _products(graph, total):
                if _multiplies(straight, second, cos) and _multiplies(crossed, first, sin):
                    parts = [join, difference, total, *terms, straight, crossed]
                    result = join.outputs[0].reshaped(whole[0].shape)
                    yield _Rotation(
                        parts, result, whole[0], cos, sin, whole[1], join.operator is _STACK
                    )


def _with_the_rest(graph: Dataflow, rotation: _Rotation) -> _Rotation | None:
    """Extends a partial rotary embedding by the `cat` that appends each head's other values."""
    x, result = rotation.x, rotation.result
    join = next(iter(result.buffer.readers), None)
    if join is None or join.operator is not _CAT or join.is_barrier:
        return None
    if (pair := _joined_pair(join)) is None:
        return None
    turned, rest = pair
    if not (turned.is_same(result) and rest.dtype is x.dtype):
        return None
    if rest.numel and not rest.is_same(x.columns(x.shape[-1], rest.shape[-1])):
        return None
    whole = x.columns(0, x.shape[-1] + rest.shape[-1])
    return rotation._replace(parts=[*rotation.parts, join], result=join.outputs[0], x=whole)


def _fuse(graph: Dataflow, rotation: _Rotation, width: int) -> bool:
    parts, result, *inputs, reads_neighbours, writes_neighbours = rotation
    rank, dtype = len(result.shape), result.dtype
    if rank > 4 or dtype not in FLOAT_TYPES or any(v.dtype is not dtype for v in inputs):
        return False
    leading = (1,) * (4 - rank) + result.shape[:-1]
    result, *inputs = (v.expanded((*leading, v.shape[-1])) for v in (result, *inputs))
    # The kernel's result is contiguous, so it takes the heads in the order that torch left them in.
    order = [*sorted(range(3), key=lambda dim: (leading[dim] > 1, -result.strides[dim])), 3]
    result, *inputs = (value.permuted(order) for value in (result, *inputs))
    return (
        result.is_contiguous
        and has_kernel(RotaryBuilder, rotate_pairs.name, graph.device.type)
        and graph.fuse(
            parts,
            rotate_pairs.overload,
            [*inputs, width, reads_neighbours, writes_neighbours],
            result.reshaped(result.shape),
        )
    )


def _products(graph: Dataflow, node: Node) -> Iterator[tuple[Node, Node]]:
    """The two products that it adds or subtracts: in its own order, and then in the other."""
    first, second = (graph.source(term, _MUL) for term in node.args[:2])
    if first and second and first is not second and node.kwargs.get("alpha", 1) == 1:
        yield from ((first, second), (second, first))


def _either_way(product: Node) -> Iterator[tuple[Value, Value]]:
    first, second = product.args
    if isinstance(first, Value) and isinstance(second, Value) and first.shape and second.shape:
        yield from ((first, second), (second, first))


def _multiplies(product: Node, x: Value, table: Value) -> bool:
    return any(a.is_same(x) and b.is_same(table) for a, b in _either_way(product))


def _joined_pair(join: Node) -> tuple[Value, Value] | None:
    """The two parts, if it joins them along its last dimension."""
    parts, dim = join.args[0], join.args[1] if join.args[1:] else 0
    rank = len(join.outputs[0].shape)
    is_pair = len(parts) == 2 and len(parts[0].shape) == len(parts[1].shape) > 0
    return (parts[0], parts[1]) if is_pair and dim % rank == rank - 1 else None


def _whole(first: Value, second: Value) -> tuple[Value, bool] | None:
    """The tensor that `first` and `second` are the halves of, and whether they are interleaved."""
    if not first.shape:
        return None
    half = first.shape[-1]
    x = first._replace(shape=(*first.shape[:-1], 2 * half), strides=(*first.strides[:-1], 1))
    for start, step in ((half, 1), (1, 2)):
        pair = x.columns(0, half, step), x.columns(start, half, step)
        if half and first.is_same(pair[0]) and second.is_same(pair[1]):
            return x, step == 2
    return None
