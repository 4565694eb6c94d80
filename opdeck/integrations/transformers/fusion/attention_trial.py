"""Finds out whether one of transformers' attention functions computes what our kernels do."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import seeded_randn
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.guards.trace import is_library_function
from opdeck.ops.attention import reference

AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]

_KEY_SIZE, _VALUE_SIZE, _TOKENS = 8, 6, 3


class Call(NamedTuple):
    """The key of a trial. It has the options' names, and their values only if None or a bool."""

    function: AttentionFunction
    is_eager: bool
    is_grouped: bool
    options: tuple[tuple[str, object], ...]

    @classmethod
    def of(
        cls,
        function: AttentionFunction,
        is_eager: bool,
        is_grouped: bool,
        options: Mapping[str, object],
    ) -> "Call":
        described = ((n, v if v is None or type(v) is bool else ...) for n, v in options.items())
        return cls(function, is_eager, is_grouped, tuple(described))


_checks: dict[Call, GuardedCheck] = {}


def computes_attention(call: Call) -> bool:
    """Whether it is the libraries' code, and gives our results for such a call."""
    if not is_library_function(call.function):
        return False
    check = _checks.get(call)
    if check is None or not check.guard.holds():
        check = _checks[call] = GuardedCheck(partial(_agrees, call))
    return check.passed


class _Unread:
    """The value of an option that our kernels do not take. A function that uses it fails."""

    def __bool__(self) -> bool:
        raise TypeError("the option was read")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__


class _Module:
    """The module that a trial passes. Reading any other attribute fails it, even by `hasattr`."""

    training, is_causal, head_dim = False, True, _KEY_SIZE

    def __init__(self, groups: int, sinks: Tensor | None) -> None:
        self.num_key_value_groups, self.sinks = groups, sinks

    def __getattr__(self, name: str) -> object:
        raise LookupError(name)


def _agrees(call: Call, recording: Recording) -> bool:
    random = seeded_randn(torch.float64)
    heads, groups = 4, 2 if call.is_grouped else 1
    key, value = (random(1, heads // groups, _TOKENS, size) for size in (_KEY_SIZE, _VALUE_SIZE))
    # Only "sdpa" is causal without a mask. The large queries would show a clamp.
    for length, is_masked, size in ((_TOKENS, False, 1), (_TOKENS, True, 30), (1, True, 1)):
        query, mask = size * random(1, heads, length, _KEY_SIZE), None
        if is_masked:
            mask = random(1, 1, length, _TOKENS)
            mask[..., 1] = -torch.inf
        known = {"dropout": 0.0, "scaling": 0.5, "position_bias": random(1, heads, length, _TOKENS)}
        if call.is_eager:  # the other kind ignores these, or refuses them
            known |= {"softcap": 2.0, "s_aux": random(heads), "sinks": random(1, heads, length, 1)}
        options = {n: known.get(n, _Unread()) if v is ... else v for n, v in call.options}
        ours: dict[str, Any] = {name: options.get(name) for name in known}
        with recording():
            module = _Module(groups, ours.get("s_aux"))
            actual, _ = call.function(module, query, key, value, mask, **options)
        added = torch.zeros_like(query[..., :_TOKENS])
        for tensor in (mask, ours["position_bias"]):
            added += 0 if tensor is None else tensor
        sinks = ours.get("s_aux") if ours.get("sinks") is None else ours["sinks"][..., 0]
        is_causal = not (call.is_eager or is_masked or options.get("is_causal") is False)
        expected = reference.attention(
            *(query, key, value, None, added),
            *(ours["scaling"] or _KEY_SIZE**-0.5, is_causal, 0),
            *(ours.get("softcap") or 0.0, sinks),
        )
        torch.testing.assert_close(actual, expected.unflatten(2, (heads, -1)), rtol=1e-4, atol=1e-4)
    return True
