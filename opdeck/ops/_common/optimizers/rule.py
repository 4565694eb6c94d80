"""What one optimizer declares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

Tensors = Sequence[Tensor]
Rate = float | Tensor

FIRST_PASS, SECOND_PASS = 1, 2  # the bits of `passes`


class Moment(NamedTuple):
    """A tensor of state with the parameter's shape. Only a rule's last may be optional."""

    key: str  # in torch's state dicts
    is_signed: bool
    is_optional: bool = False


class TorchStep(NamedTuple):
    """torch's fused operator for a rule, with its options but for `lr`."""

    operator: str
    options: dict[str, float | bool]


@dataclass(frozen=True, eq=False)
class Rule:
    """`settings` is a NamedTuple of floats and bools, which starts with `lr` and has `maximize`.

    `advance(value, grad, moments, rate, step, settings)` gives the new value and moments.

    A rule with `direction` needs each tensor's norms. Its `advance` gives only the moments, and its
    step is `direction(value, moments, step, settings)` times `rate` and times the parameter's norm
    over the direction's, between the settings' `min_ratio` and `max_ratio`. Its settings end in
    `squares`, fp32 `[tensors, 2]`, and `passes`. The first pass leaves the two squared norms there
    and the second reads them, so a caller can add up the shards' between the two.

    `in_torch(call)` gives torch's own step that does the same, if there is one.
    """

    name: str
    moments: tuple[Moment, ...]
    settings: Any
    advance: Callable[..., Tensors]
    direction: Callable[..., Tensor] | None = None
    in_torch: Callable[["Call"], TorchStep | None] | None = None

    @property
    def list_names(self) -> tuple[str, ...]:
        moments = (f"{moment.key}s" for moment in self.moments)
        return ("params", "grads", *moments, "compensations", "offsets", "steps")

    def divisor_of(self, number: int, moments: Tensors) -> Tensor | None:
        """As in Adam, a moment with a sign is divided by the root of the next, if that has none."""
        signs = [m.is_signed for m in self.moments[number : number + 2] if not m.is_optional]
        return moments[number + 1] if signs == [True, False] else None

    def parsed(self, args: Sequence[Any], *, has_offsets: bool) -> "Call":
        """The arguments of an operator on lists."""
        count = len(self.moments) + 4 + has_offsets
        params, grads, *moments, compensations = args[: len(self.moments) + 3]
        offsets, steps = args[count - 2] if has_offsets else (), args[count - 1]
        return Call(
            params, grads, moments, compensations, offsets, steps, *self.options(args[count:])
        )

    def options(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return (*args[:3], self.settings(*args[3:-1]), args[-1] and args[1] is not None)


class Call(NamedTuple):
    params: Tensors
    grads: Tensors
    moments: Sequence[Tensors]
    compensations: Tensors
    offsets: Tensors
    steps: Tensors
    lr_scale: Tensor | None
    grad_scale: Tensor | None
    found_inf: Tensor | None
    settings: Any
    unscale_grads: bool

    @property
    def lists(self) -> list[Tensors]:
        return [
            self.params,
            self.grads,
            *self.moments,
            self.compensations,
            self.offsets,
            self.steps,
        ]


def one_minus_power(beta: float, step: Tensor) -> Tensor:
    """`1 - beta**step`, which computed as written loses half of fp32's digits."""
    return -(step * math.log(beta)).expm1() if beta else step.new_ones(())
