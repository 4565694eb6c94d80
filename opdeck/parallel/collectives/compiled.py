"""The ranks' agreement as an operator, which a compiled graph runs at each call."""

import ast
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .agreement import Call, leaves_of
from .group import TensorParallelGroup, team_named

_LIBRARY = torch.library.Library("opdeck_ranks", "FRAGMENT")
# A compiler keeps an operator that writes, and keeps the writes to one tensor in order.
_LIBRARY.define(
    "agree(Tensor(a!) calls, Tensor[] tensors, SymInt[] numbers, str layout, str team) -> ()"
)


def agree_in_graph(
    team: TensorParallelGroup, about: Mapping[str, Any], arguments: Mapping[str, Any]
) -> None:
    """Tensors and numbers may change from call to call. The rest is fixed when it is traced."""
    tensors, numbers, layout = [], [], []
    for name, value in {**about, **leaves_of(arguments)}.items():
        if isinstance(value, bool | str):
            layout.append(f"({name!r}, 'constant', {value!r})")
        elif isinstance(value, int):
            numbers.append(value)
            layout.append(f"({name!r}, 'number', None)")
        elif isinstance(value, float):
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
            layout.append(f"({name!r}, 'tensor', None)")
        elif type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            tensors.append(value.detach())
            layout.append(f"({name!r}, 'tensor', None)")
    torch.ops.opdeck_ranks.agree(team.calls, tensors, numbers, ", ".join(layout), team.name)


def _agree(
    calls: Tensor, tensors: list[Tensor], numbers: list[int], layout: str, team: str
) -> None:
    given = {"tensor": iter(tensors), "number": iter(numbers)}
    values = {
        name: constant if kind == "constant" else next(given[kind])
        for name, kind, constant in _parsed(layout)
    }
    calls.add_(1)
    Call(values, {}).agree(team_named(team), may_wait=False, is_compiled=True)


@functools.lru_cache(maxsize=64)
def _parsed(layout: str) -> list[tuple[str, str, Any]]:
    return ast.literal_eval(f"[{layout}]")


_LIBRARY.impl("agree", _agree, "CompositeExplicitAutograd")
torch.library.register_fake("opdeck_ranks::agree", lambda *args: None, lib=_LIBRARY)
