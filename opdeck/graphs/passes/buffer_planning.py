"""Plans a graph's memory: results that nobody else holds share a few buffers."""

import bisect

import torch
from torch import Tensor, UntypedStorage

from opdeck.graphs.step import Step

from .dataflow import Dataflow
from .values import Buffer, Node, Value, mapped, values_in

_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def assign_buffers(graph: Dataflow) -> tuple[list[Step], list[Tensor]]:
    """Returns the steps on their final memory, and the tensors that are held outside the graph.

    A step whose result is constant runs here once, and is left out.
    """
    storages: dict[Buffer, UntypedStorage] = {}
    tensors, held = dict(graph.tensors), dict[Buffer, Tensor]()

    def tensor_of(value: Value) -> Tensor:
        buffer = value.buffer
        if value not in tensors:
            tensors[value] = value.on(storages[buffer] if buffer.held is None else buffer.held)
        if buffer.held is not None:
            held.setdefault(buffer, tensors[value])
        return tensors[value]

    planned: list[Step] = []
    free: list[UntypedStorage] = []  # by size
    constants: set[Buffer] = set()
    for node in graph:
        made = dict.fromkeys(v.buffer for v in values_in(node.outputs) if v.buffer.maker is node)
        is_constant = _is_constant(node, constants)
        for buffer in made:
            if buffer.held is None:
                storages[buffer] = _take(buffer.nbytes, [] if is_constant else free, graph.device)
        parts = mapped((node.args, node.kwargs, node.outputs), Value, tensor_of)
        if is_constant:
            Step(node.operator, *parts).run()
            constants.update(made)
            continue
        planned.append(Step(node.operator, *parts))
        for buffer in dict.fromkeys([*(value.buffer for value in node.reads), *made]):
            is_lent = buffer.held is None and buffer not in constants
            if is_lent and all(reader.at <= node.at for reader in buffer.readers):
                bisect.insort(free, storages[buffer], key=len)
    return planned, list(held.values())


def _take(size: int, free: list[UntypedStorage], device: torch.device) -> UntypedStorage:
    at = bisect.bisect_left(free, size, key=len)
    if at < len(free) and len(free[at]) <= 4 * size + 4096:
        return free.pop(at)
    return torch.UntypedStorage(size, device=device)


def _is_constant(node: Node, constants: set[Buffer]) -> bool:
    if node.operator.namespace != "aten" or not node.is_pure:
        return False
    if any(value.buffer.held is not None or value.buffer.writers for value in node.outputs):
        return False
    if node.operator is torch.ops.aten.lift_fresh_copy.default:
        # Python's numbers, unless the memory is a NumPy array's, which cannot be resized.
        source = node.args[0].buffer.held
        return source is not None and source.resizable()
    reads_only_shape = node.operator.overloadpacket.__name__ in _LIKE
    return reads_only_shape or all(value.buffer in constants for value in node.reads)
