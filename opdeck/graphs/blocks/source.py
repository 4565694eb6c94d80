"""Writes a block's steps as a Python function, with its sizes in terms of the batch and tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, UntypedStorage

from opdeck._utils.torch_internals import call_boxed
from opdeck.graphs.passes.dataflow import Dataflow
from opdeck.graphs.passes.projections import JOINED
from opdeck.graphs.passes.values import Buffer, Node, PythonCall, Value, mapped
from opdeck.ops.activation.operators import bias_activation, gated_activation

from .placeholders import Untraceable
from .recording import BlockRecorder

# Two shapes of a call. From one to the other, a size grows by 2 for each factor `batch` that it
# has, and by 3 for each factor `tokens`.
SHAPES = (2, 3), (4, 9)
_SIZE = re.compile(r"<(\d+)>")
_PRODUCTS = {*JOINED, *JOINED.values()}
_ACTIVATIONS = {bias_activation.overload, gated_activation.overload}
_LEADING = {*SHAPES, *(shape[1:] for shape in SHAPES)}
_ROWS_IN_CHUNK = 128


class Source:
    """The program's text for one shape of call, with each size marked as `<size>`.

    `rows` and `parameters` map the program's expressions to the tensors that were recorded.
    """

    def __init__(
        self,
        graph: Dataflow,
        recorder: BlockRecorder,
        rows: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
    ) -> None:
        self._recorder = recorder
        self._rows, self._inputs = rows, {**rows, **parameters}
        self._made: dict[Buffer, tuple[str, Value]] = {}
        self._dense_rows: dict[str, str] = {}
        body, nodes = [], list(graph)
        while nodes:
            if _starts_with_feed_forward(nodes):
                body += self._in_chunks(nodes[:3])
                del nodes[:3]
            else:
                body += self._lines(nodes.pop(0))
        lines = [f"{name} = {source}.contiguous()" for source, name in self._dense_rows.items()]
        header = "def program(args, kwargs, modules, tensors, attend, batch, tokens):"
        self.text = "\n    ".join([header, *lines, *body])
        self.uses, self.constants = recorder.uses, recorder.constants

    def _lines(self, node: Node) -> list[str]:
        if isinstance(node.operator, PythonCall):
            call = node.operator.source.format(*map(self._view, node.args))
        else:
            call = self._call(node)
        results = list(filter(None, node.outputs))
        for result in results:
            if result.offset or result.buffer.held is not None:
                raise Untraceable("it keeps a result")
            self._made[result.buffer] = f"value_{len(self._made)}", result
        if results:
            names = ", ".join(self._made[result.buffer][0] for result in results)
            call = f"{names} = {_as_recorded(call, node)}"
        used = dict.fromkeys(value.buffer for value in node.reads if value.buffer in self._made)
        dead = [self._made[b][0] for b in used if all(r.at <= node.at for r in b.readers)]
        return [call, *(f"del {name}" for name in dead)]

    def _call(self, node: Node) -> str:
        if node.is_barrier:
            raise Untraceable("it uses an unusual tensor")
        views: list[str] = []

        def note(value: Value) -> Tensor:
            views.append(self._view(value))
            return torch.empty(0, device="cpu")  # for the recording to leave a blank

        args, kwargs = mapped((node.args, node.kwargs), Value, note)
        arguments = self._recorder.arguments(args, kwargs, [])
        return f"{self._recorder.constant(node.operator)}({arguments.format(*views)})"

    def _view(self, value: Value | Tensor) -> str:
        if not isinstance(value, Value):
            raise Untraceable("it uses an unusual tensor")
        name, base = self._made.get(value.buffer) or self._input(value)
        if value.dtype is not base.dtype:
            raise Untraceable("it reads a tensor's bits")
        if value[2:] == base[2:]:
            return name
        view = f"{name}.as_strided({_marked(value.shape)}, {_marked(value.strides)}"
        offset = value.offset - base.offset
        return f"{view}, {name}.storage_offset() + <{offset}>)" if offset else f"{view})"

    def _input(self, value: Value) -> tuple[str, Value]:
        """Finds the argument or parameter that the value is a view of.

        The program serves other layers too, so it may read no other tensor.
        """
        address = cast(UntypedStorage, value.buffer.held).data_ptr()
        address += value.offset * value.dtype.itemsize
        found = [s for s, t in self._inputs.items() if 0 <= address - t.data_ptr() < t.nbytes]
        if len(found) != 1:
            raise Untraceable("it reads a tensor that is no parameter of its own")
        name, tensor = found[0], self._inputs[found[0]]
        if name in self._rows:
            name = self._dense_rows.setdefault(name, f"rows_{len(self._dense_rows)}")
        offset = value.offset - (address - tensor.data_ptr()) // tensor.element_size()
        return name, Value(value.buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def _in_chunks(self, nodes: Sequence[Node]) -> list[str]:
        if not (x := self._view(nodes[0].args[0])).isidentifier():
            return [line for node in nodes for line in self._lines(node)]
        # The inner function's parameters hide the outer one's variables of the same names.
        lines = [line for node in nodes for line in self._lines(node)]
        result = self._made[nodes[-1].outputs[0].buffer][0]
        wrapped = [
            f"def feed_forward({x}, batch, tokens):",
            *(f"    {line}" for line in (*lines, f"return {result}")),
            f"{result} = in_chunks(feed_forward, {x})",
        ]
        if f"del {x}" in lines:
            wrapped.append(f"del {x}")
        return wrapped


def _marked(sizes: Sequence[int]) -> str:
    return f"({''.join(f'<{size}>, ' for size in sizes)})"


def _as_recorded(call: str, node: Node) -> str:
    """Gives a call's result the strides that were recorded.

    opdeck's results are contiguous, but torch lays its own out by their arguments' strides.
    """
    result = node.outputs[0]
    if isinstance(node.operator, PythonCall):
        return f"{call}.reshape({_marked(result.shape)}).contiguous()"
    if node.operator.namespace == "opdeck":
        return call
    if result.is_contiguous:
        return f"{call}.contiguous()"
    return f"with_strides({call}, {_marked(result.strides)})"


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    triples = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in triples):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _starts_with_feed_forward(nodes: Sequence[Node]) -> bool:
    """Whether the first three nodes are a product, its activation and a product of that."""
    if len(nodes) < 3 or nodes[1].operator not in _ACTIVATIONS:
        return False
    up, activation, down = nodes[:3]
    if up.operator not in _PRODUCTS or down.operator not in _PRODUCTS:
        return False
    x, wide, activated = up.args[0], up.outputs[0], activation.outputs[0]
    is_chain = {*wide.buffer.readers, *activated.buffer.readers} == {activation, down}
    views = [*activation.reads, down.args[0]]
    are_rows = all(
        v.buffer.maker in (up, activation) and v.shape[:-1] == x.shape[:-1] for v in views
    )
    return is_chain and are_rows and x.is_contiguous and x.shape[:-1] in _LEADING


def _in_chunks(block: Callable[[Tensor, int, int], Tensor], x: Tensor) -> Tensor:
    """Runs a feed-forward block on a few rows at a time, so that they stay in the CPU's cache."""
    leading = x.shape[:-1]
    chunks = leading.numel() // (_ROWS_IN_CHUNK * torch.get_num_threads())
    if chunks < 2 or not x.is_cpu:
        return block(x, leading.numel() // leading[-1], leading[-1])
    one_sequence = x.view(*[1] * (x.dim() - 2), -1, x.shape[-1])
    results = [block(rows, 1, rows.shape[-2]) for rows in one_sequence.tensor_split(chunks, -2)]
    return torch.cat(results, -2).view(*leading, -1)


def compiled(small: Source, large: Source) -> Callable[..., object]:
    """The function for every shape, from the texts for the two `SHAPES`."""
    first, second = _SIZE.split(small.text), _SIZE.split(large.text)
    if (first[::2], small.uses, small.constants) != (second[::2], large.uses, large.constants):
        raise Untraceable("what it does depends on its arguments' sizes")
    first[1::2] = map(_size_expression, map(int, first[1::2]), map(int, second[1::2]))
    scope = {"__name__": __name__, "in_chunks": _in_chunks, "with_strides": _with_strides}
    for name, value in small.constants.items():
        is_ours = getattr(value, "namespace", None) == "opdeck"
        scope[name] = partial(call_boxed, value._handle) if is_ours else value  # type: ignore[attr-defined]
    exec(compile("".join(first), "<a block's program>", "exec"), scope)
    return scope["program"]  # type: ignore[return-value]


def _size_expression(small: int, large: int) -> str:
    """The multiple of `batch` or `tokens` that has these values at the two `SHAPES`."""
    batch, tokens = SHAPES[0]
    growths = {"": 1, "batch": batch, "tokens": tokens, "batch * tokens": batch * tokens}
    for factors, growth in growths.items():
        if large == small * growth and small % growth == 0:
            return f"{small // growth} * {factors}" if factors else str(small)
    raise Untraceable("one of its sizes is no multiple of the batch or the tokens")
