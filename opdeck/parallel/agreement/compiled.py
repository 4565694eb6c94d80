"""The checks of calls and gradients as custom operators, so that a compiled graph runs them."""

import ast
import functools
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from opdeck.ops.all_reduce.by_name import register_comparer
from opdeck.ops.all_reduce.operators import compare_calls
from opdeck.parallel.ranks.group import TensorParallelGroup

from .calls import Call

# By the id of its group, which it keeps alive.
_comparers: "weakref.WeakValueDictionary[int, Comparer]" = weakref.WeakValueDictionary()


def comparer_of(group: TensorParallelGroup) -> "Comparer":
    if (comparer := _comparers.get(id(group))) is None:
        comparer = _comparers[id(group)] = Comparer(group)
    return comparer


class Comparer:
    """Implements the operators for one group. They cannot take objects, so they take its `name`."""

    def __init__(self, group: TensorParallelGroup) -> None:
        self.group, self.name = group, register_comparer(self)
        # `compare_calls` mutates this, so that a compiler neither removes nor reorders its calls.
        with torch.inference_mode(False):
            self._counter = torch.zeros((), dtype=torch.int64, device="cpu")

    def agree_in_graph(self, values: Mapping[str, object]) -> None:
        """Adds the check of a call to the graph. Strings and booleans become constants in it."""
        tensors, numbers, layout = [], [], []
        for name, value in values.items():
            if isinstance(value, bool | str):
                layout.append(f"({name!r}, 'constant', {value!r})")
            elif isinstance(value, int):
                numbers.append(value)
                layout.append(f"({name!r}, 'number', None)")
            elif isinstance(value, float):
                tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
                layout.append(f"({name!r}, 'tensor', None)")
            elif isinstance(value, Tensor) and _is_plain(value):
                tensors.append(value.detach())
                layout.append(f"({name!r}, 'tensor', None)")
        compare_calls(self._counter, tensors, numbers, ", ".join(layout), self.name)

    def compare_calls(self, tensors: list[Tensor], numbers: list[int], layout: str) -> None:
        given: dict[str, Iterator[object]] = {"tensor": iter(tensors), "number": iter(numbers)}
        values = {
            name: constant if kind == "constant" else next(given[kind])
            for name, kind, constant in _parsed(layout)
        }
        Call(values).agree(self.group, may_wait=False, is_compiled=True)

    def compare_gradient(self, summary: Tensor, output: int, tolerance: float) -> None:
        """Raises unless the ranks have close summaries of the gradient of output number `output`.

        The first element of `summary` is a norm, which scales the tolerance.
        """
        own = torch.tensor([output, *summary.tolist()], dtype=torch.float64, device="cpu")
        found = self.group.exchange_tensor(own)
        summaries = found[:, 1:].nan_to_num(1e300, 1e300, 1e300)  # all overflows are alike
        is_far = (summaries - summaries[0]).abs().amax(1) > tolerance * summaries[:, 0].min()
        if (differs := is_far | (found[:, 0] != found[0, 0])).any():
            raise ValueError(
                f"rank {int(differs.nonzero()[0])} of this tensor-parallel model computed a "
                "different loss from rank 0. Give different labels or weights only to different "
                "replicas of the model"
            )


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


@functools.lru_cache(maxsize=64)
def _parsed(layout: str) -> list[tuple[str, str, object]]:
    return ast.literal_eval(f"[{layout}]")
