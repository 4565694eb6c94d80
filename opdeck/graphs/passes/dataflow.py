"""Which step makes, reads and writes each buffer, and the edits that keep a graph's results.

A pass finds a pattern with `calls` and `source`, and hands its nodes to `fuse`. That checks what no
pattern shows: other readers, views, writes in place and results that somebody holds.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opdeck._utils.schemas import written_arguments
from opdeck._utils.torch_internals import OpOverload
from opdeck.graphs.step import KNOWN_NAMESPACES, Step

from .values import Buffer, Node, PythonCall, Value, has_plain_memory, mapped, values_in


class Dataflow:
    """A graph for the passes to edit.

    It empties `steps`, to find out which of their results anything else still refers to.
    """

    def __init__(self, steps: list[Step], device: torch.device) -> None:
        self.device = device
        self.tensors: dict[Value, Tensor] = {}  # those that are older than the graph
        self._buffers: dict[int, Buffer] = {}
        self._made: list[tuple[Buffer, weakref.ref[UntypedStorage]]] = []
        self._nodes: list[Node | None] = [None] * len(steps)
        self._is_plain = True
        for at in range(len(steps)):
            self._put(self._lift(steps[at]), at)
        steps.clear()
        for buffer, storage in self._made:
            buffer.held = storage()
        older = [buffer for buffer in self._buffers.values() if buffer.is_older]
        del self._buffers, self._made
        for buffer in _overlapping(older):
            if buffer.writers:
                for node in buffer.readers:
                    node.is_barrier = True
        self._barriers = [node.at for node in self if node.is_barrier]

    def __del__(self) -> None:
        """Nodes and buffers refer to each other, and would keep the weights until a collection."""
        for node in self:
            node.args, node.kwargs, node.outputs, node.reads, node.writes = [], {}, [], [], []

    def __iter__(self) -> Iterator[Node]:
        """A pass may edit the graph meanwhile."""
        return filter(None, self._nodes)

    def calls(self, *operators: OpOverload) -> Iterator[Node]:
        return (node for node in self if node.operator in operators and not node.is_barrier)

    def source(self, value: object, *operators: OpOverload, reshaped: bool = False) -> Node | None:
        """The call of one of these operators whose first result this is, whole and never changed.

        With `reshaped`, a contiguous view of it in another shape counts too.
        """
        if not isinstance(value, Value) or value.buffer.writers:
            return None
        node = value.buffer.maker
        if node is None or node.operator not in operators or not node.is_pure:
            return None
        result = node.outputs[0]
        is_whole = value.is_reshape_of(result) if reshaped else value.is_same(result)
        return node if is_whole else None

    def is_unchanged(self, value: Value, first: int, second: int) -> bool:
        """Whether steps at these two indices would read the same data in the value."""
        low, high = sorted((first, second))
        buffer = value.buffer
        if buffer.maker is not None and buffer.maker.at >= low:
            return False
        is_written = any(low <= writer.at < high for writer in buffer.writers)
        return not (is_written or self.has_barrier(low, high))

    def has_barrier(self, after: int, before: int) -> bool:
        barriers = self._barriers
        return bisect.bisect_right(barriers, after) < bisect.bisect_left(barriers, before)

    def fuse(
        self, parts: Sequence[Node], operator: OpOverload, args: list[Any], *outputs: Value
    ) -> bool:
        """Replaces `parts` by one call, unless that could change a result. Returns whether it did.

        The call must read only what the parts read, and its outputs must lie in buffers that they
        made.
        """
        if any(value.buffer.maker in parts for value in values_in(args)):
            return False
        kept = {output.buffer for output in outputs}
        first, last = min(part.at for part in parts), max(part.at for part in parts)
        users: list[int] = []
        for part in parts:
            if not part.is_pure:
                return False
            for result in part.outputs:
                buffer = result.buffer
                others = [node.at for node in buffer.readers if node not in parts]
                if buffer not in kept and (others or buffer.held is not None):
                    return False
                if any(writer.at < last for writer in buffer.writers):
                    return False
                users += others
        inputs = [(v, part.at) for part in parts for v in part.reads if v.buffer.maker not in parts]
        for at in (last, first):
            is_early_enough = all(at < user for user in users)
            if is_early_enough and all(self.is_unchanged(v, was, at) for v, was in inputs):
                self.replace(parts, Node(operator, args, {}, list(outputs)), at)
                return True
        return False

    def replace(self, parts: Sequence[Node], node: Node, at: int) -> None:
        """Replaces `parts` by the node, with no check. `at` is the index of one of the parts."""
        for part in parts:
            self.remove(part)
        self._put(node, at)

    def remove(self, node: Node) -> None:
        self._nodes[node.at] = None
        for value in node.reads:
            value.buffer.readers.remove(node)
        for value in node.writes:
            value.buffer.writers.remove(node)
        for value in values_in(node.outputs):
            if value.buffer.maker is node:
                value.buffer.maker = None

    def redirect(self, buffer: Buffer, moved: Callable[[Value], Value]) -> None:
        """Has every user of the buffer use `moved(value)` for each value in it, with no check."""

        def new(value: Value) -> Value:
            return moved(value) if value.buffer is buffer else value

        for node in dict.fromkeys([*buffer.readers, *buffer.writers]):
            self.remove(node)
            node.args, node.kwargs, node.outputs = mapped(
                (node.args, node.kwargs, node.outputs), Value, new
            )
            self._put(node, node.at)

    def _put(self, node: Node, at: int) -> None:
        node.at, self._nodes[at] = at, node
        node.reads = values_in((node.args, node.kwargs))
        node.writes = []
        if not isinstance(node.operator, PythonCall):
            node.writes = values_in(written_arguments(node.operator, node.args, node.kwargs))
        for value in values_in(node.outputs):
            buffer = value.buffer
            if buffer.is_older or buffer.maker not in (None, node):  # an undeclared view
                node.reads.append(value)
                node.writes.append(value)
            else:
                buffer.maker = node
        for value in node.reads:
            value.buffer.readers.append(node)
        for value in node.writes:
            value.buffer.writers.append(node)

    def _lift(self, step: Step) -> Node:
        self._is_plain = step.operator.namespace in KNOWN_NAMESPACES
        args, kwargs = mapped(step[1:3], Tensor, self._argument)
        outputs = mapped(step.outputs, Tensor, self._result)
        return Node(step.operator, args, kwargs, outputs, is_barrier=not self._is_plain)

    def _argument(self, tensor: Tensor) -> Value | Tensor:
        value = self._value(tensor, is_result=False)
        if isinstance(value, Value) and value.buffer.is_older:
            self.tensors[value] = tensor
        return value

    def _result(self, tensor: Tensor) -> Value | Tensor:
        return self._value(tensor, is_result=True)

    def _value(self, tensor: Tensor, *, is_result: bool) -> Value | Tensor:
        if not has_plain_memory(tensor) or tensor.device != self.device:
            self._is_plain = False
            return tensor  # which holds any storage that it is a view of
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(id(storage))) is None:
            buffer = self._buffers[id(storage)] = Buffer(storage.nbytes())
            if is_result:
                self._made.append((buffer, weakref.ref(storage)))
            else:
                buffer.held, buffer.is_older = storage, True
        offset = int(tensor.storage_offset())
        return Value(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


def _overlapping(buffers: list[Buffer]) -> set[Buffer]:
    """Two storages can have one memory, as when both come from one NumPy array."""
    spans = [(buffer.held.data_ptr(), buffer) for buffer in buffers if buffer.held]
    found: set[Buffer] = set()
    end, furthest = 0, None
    for start, buffer in sorted(spans, key=itemgetter(0)):
        if furthest is not None and start < end:
            found |= {furthest, buffer}
        if start + buffer.nbytes > end:
            end, furthest = start + buffer.nbytes, buffer
    return found
