"""Joins the quantized products that share an input into one call, with results side by side."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from opdeck.ops.linear import operators as linear
from opdeck.ops.per_token_linear import operators as per_token

from .dataflow import Dataflow
from .values import ALIGNMENT, Node, PythonCall, Value

# Each operator for one weight, with the operator for several. The second takes the same arguments,
# with a list for each one that may differ between the weights.
_FOR_SEVERAL = {
    linear.quantized_linear.overload: linear.quantized_linears,
    linear.compact_linear.overload: linear.compact_linears,
    linear.compact_device_linear.overload: linear.compact_device_linears,
    linear.planar_linear.overload: linear.planar_linears,
    per_token.per_token_linear.overload: per_token.per_token_linears,
}
JOINED = {single: several.overload for single, several in _FOR_SEVERAL.items()}
_COMPACT = (linear.compact_linear.overload, linear.compact_device_linear.overload)
# torch's operators that give the same bits for any strides, as all of opdeck's do.
_BLIND_TO_STRIDES = {
    *("add", "sub", "mul", "div", "neg", "relu", "clamp"),
    *("cat", "stack", "clone", "_to_copy", "copy", "index_copy"),
}


def join_projections(graph: Dataflow) -> None:
    keys: dict[Node, Hashable] = {}
    for node in graph.calls(*JOINED):
        if node.is_pure and can_be_columns(node.outputs[0]):
            keys[node] = _key_of(node)
    for run in joinable_runs(graph, keys):
        _join(graph, run)


def _key_of(node: Node) -> Hashable:
    """Equal for the products that one call can take."""
    key: list[Hashable] = [node.operator]
    types = _FOR_SEVERAL[node.operator].argument_types
    for (name, kind), value in zip(types.items(), node.args, strict=True):
        if not kind.startswith("List"):
            key.append(value)
        elif name == "biases":
            key.append(value is None)
        elif kind == "List[Tensor]" and node.operator not in _COMPACT:  # whose schemes may differ
            key.append((value.dtype, value.shape[1:]))
    return tuple(key)


def joinable_runs(graph: Dataflow, keys: Mapping[Node, Hashable]) -> list[list[Node]]:
    """Groups of nodes with equal keys, all of which could run at the index of the first."""
    groups: dict[Hashable, list[list[Node]]] = defaultdict(list)
    for node, key in keys.items():
        runs = groups[key]
        if runs and all(graph.is_unchanged(v, runs[-1][0].at, node.at) for v in node.reads):
            runs[-1].append(node)
        else:
            runs.append([node])
    return [run for runs in groups.values() for run in runs if len(run) > 1]


def _join(graph: Dataflow, run: list[Node]) -> None:
    # An earlier join may have moved their input, but moves it alike for all.
    members, width = [], 0
    for node in sorted(run, key=lambda node: _is_ragged(node.outputs[0])):
        result = node.outputs[0]
        is_in_one_row = result.numel == result.shape[-1]
        is_as_it_was = is_in_one_row and width * result.dtype.itemsize % ALIGNMENT == 0
        if is_as_it_was or takes_any_strides(result):
            members.append(node)
            width += result.shape[-1]
    if len(members) < 2:
        return
    results = [node.outputs[0] for node in members]
    joined = Value.new((*results[0].shape[:-1], width), results[0].dtype)
    operator, args = JOINED[members[0].operator], _joined_arguments(members)
    graph.replace(members, Node(operator, args, {}, [joined]), min(node.at for node in members))
    move_into_columns(graph, results, joined)


def _joined_arguments(members: list[Node]) -> list[Any]:
    types = _FOR_SEVERAL[members[0].operator].argument_types
    args = []
    for kind, *values in zip(types.values(), *(node.args for node in members), strict=True):
        if kind.startswith("List"):
            args.append([value for value in values if value is not None])
        else:
            args.append(values[0])
    return args


def _is_ragged(result: Value) -> bool:
    return result.shape[-1] * result.dtype.itemsize % ALIGNMENT != 0


def can_be_columns(result: Value) -> bool:
    """Whether every view of this contiguous result could be expressed within a wider result."""
    buffer, width = result.buffer, result.shape[-1]
    views = [v for node in buffer.readers for v in node.reads if v.buffer is buffer]
    if buffer.held is not None or result.offset or not (result.numel and result.is_contiguous):
        return False
    return all(view.dtype is result.dtype and _last_column(view, width) < width for view in views)


def _last_column(view: Value, width: int) -> int:
    pairs = zip(view.shape, view.strides, strict=True)
    return view.offset % width + sum((size - 1) * (stride % width) for size, stride in pairs)


def takes_any_strides(result: Value) -> bool:
    """Whether all that use it would give the same bits if its rows lay further apart."""
    for node in result.buffer.readers:
        if isinstance(node.operator, PythonCall):
            if not node.operator.takes_any_strides:
                return False
        elif node.operator.namespace == "aten":
            is_blind = node.operator.overloadpacket.__name__.removesuffix("_") in _BLIND_TO_STRIDES
            if not is_blind or node.kwargs.get("alpha", 1) != 1:
                return False
        elif node in result.buffer.writers or node.is_barrier:
            return False
    return True


def move_into_columns(graph: Dataflow, results: Sequence[Value], joined: Value) -> None:
    """Has the users of these results read the columns of `joined`, where they lie side by side."""
    first = 0
    for result in results:
        graph.redirect(result.buffer, partial(_in_columns, joined, first, result.shape[-1]))
        first += result.shape[-1]


def _in_columns(joined: Value, first: int, width: int, view: Value) -> Value:
    def widened(distance: int) -> int:
        rows, columns = divmod(distance, width)
        return rows * joined.shape[-1] + columns

    is_in_one_row = joined.numel == joined.shape[-1]
    strides = view.strides if is_in_one_row else tuple(map(widened, view.strides))
    return view._replace(buffer=joined.buffer, strides=strides, offset=first + widened(view.offset))
