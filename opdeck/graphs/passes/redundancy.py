"""Removes the steps that change nothing: dead ones, repeated ones, and copies there and back."""

from collections.abc import Hashable
from functools import partial

import torch

from opdeck.ops.all_reduce.operators import all_gather, all_reduce, compare_gradient

from .dataflow import Dataflow
from .values import ALIGNMENT, Buffer, Node, Value, values_in

aten = torch.ops.aten
# The other ranks wait for these, even if this one has no use for the result.
_COLLECTIVES = {each.overload for each in (all_reduce, all_gather, compare_gradient)}


def drop_dead_steps(graph: Dataflow) -> None:
    for node in reversed(list(graph)):
        results = [value.buffer for value in (*values_in(node.outputs), *node.writes)]
        # Python may have read a shape that depends on the data, which a replay then checks.
        is_check = torch.Tag.dynamic_output_shape in node.operator.tags
        has_effect = node.is_barrier or node.is_random or node.operator in _COLLECTIVES
        may_go = results and not (has_effect or is_check)
        if may_go and not any(_is_seen_after(node, buffer) for buffer in results):
            graph.remove(node)


def _is_seen_after(node: Node, buffer: Buffer) -> bool:
    return buffer.held is not None or any(reader.at > node.at for reader in buffer.readers)


def drop_repeated_steps(graph: Dataflow) -> None:
    """Some models make the same mask or rotary table in each layer."""
    seen: dict[Hashable, Node] = {}
    for node in graph:
        if node.operator.namespace != "aten" or not node.is_pure:
            continue
        if any(v.buffer.held is not None or v.buffer.writers for v in node.outputs):
            continue
        key = (node.operator, _frozen(node.args), _frozen(list(node.kwargs.items())))
        first = seen.setdefault(key, node)
        if first is node:
            continue
        is_alike = [v[1:] for v in first.outputs] == [v[1:] for v in node.outputs]
        if not (is_alike and all(graph.is_unchanged(v, first.at, node.at) for v in node.reads)):
            seen[key] = node
            continue
        graph.remove(node)
        for earlier, repeated in zip(first.outputs, node.outputs, strict=True):
            graph.redirect(repeated.buffer, partial(_within, earlier.buffer, 0))


def _frozen(item: object) -> Hashable:
    if isinstance(item, Value):
        return item
    if isinstance(item, (list, tuple)):
        return tuple(map(_frozen, item))
    return repr(item)  # 1, 1.0 and True are equal, and so are the two zeros


def _within(buffer: Buffer, start: int, value: Value) -> Value:
    return value._replace(buffer=buffer, offset=value.offset + start // value.dtype.itemsize)


def update_in_place(graph: Dataflow) -> None:
    """A state that is cloned, changed and copied back is changed where it is."""
    for copy in graph.calls(aten.copy_.default):
        state, changed = copy.args[:2]
        clone = changed.buffer.maker if isinstance(changed, Value) else None
        if clone is None or clone.operator is not aten.clone.default or not clone.is_pure:
            continue
        start, buffer = state.offset * state.dtype.itemsize, changed.buffer
        is_round_trip = (
            state.is_contiguous
            and state.is_reshape_of(clone.args[0])
            and all(v.is_contiguous for v in (changed, clone.args[0], clone.outputs[0]))
            and changed.is_reshape_of(clone.outputs[0])
            and (changed.dtype, changed.numel) == (state.dtype, state.numel)
        )
        if (
            is_round_trip
            and start % ALIGNMENT == 0
            and not (_is_seen_after(copy, buffer) or graph.has_barrier(clone.at, copy.at))
            and not any(clone.at < node.at < copy.at for node in state.buffer.readers)
        ):
            graph.remove(clone)
            graph.remove(copy)
            graph.redirect(buffer, partial(_within, state.buffer, start))
