"""The declaration of one optimizer's update rule."""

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
    """torch's own fused operator for a rule, with all its keyword arguments except `lr`."""

    operator: str
    options: dict[str, float | bool]


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule.

    Attributes:
        name: The op's name.
        moments: Its state for each parameter.
        settings: A NamedTuple class of floats and bools, which starts with `lr` and has `maximize`.
        advance: `advance(value, grad, moments, rate, step, settings)` returns the new value and
            moments.
        direction: For a rule that needs each tensor's norms, such as LAMB. `advance` then changes
            only the moments. The update is `direction(value, moments, step, settings)` times `rate`
            times the trust ratio: the parameter's norm over the direction's, clamped to the
            settings' `min_ratio` and `max_ratio`. The settings end in `squares`, fp32 `[tensors,
            2]`, and `passes`. The first pass writes the two squared norms to `squares` and the
            second reads them, so a caller can all-reduce them in between.
        in_torch: `in_torch(call)` returns torch's equivalent fused step, if there is one.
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
        """As in Adam, a signed moment is divided by the root of the next, if that is unsigned."""
        signs = [m.is_signed for m in self.moments[number : number + 2] if not m.is_optional]
        return moments[number + 1] if signs == [True, False] else None

    def parsed(self, args: Sequence[Any], *, has_offsets: bool) -> "Call":
        """The positional arguments of a multi-tensor operator, as a `Call`."""
        count = len(self.moments) + 4 + has_offsets
        params, grads, *moments, compensations = args[: len(self.moments) + 3]
        offsets, steps = args[count - 2] if has_offsets else (), args[count - 1]
        return Call(
            params, grads, moments, compensations, offsets, steps, *self.options(args[count:])
        )

    def options(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The last five fields of a `Call`, from the arguments that follow the state."""
        lr_scale, grad_scale, found_inf, *settings, unscale_grads = args
        unscale_grads = unscale_grads and grad_scale is not None
        return lr_scale, grad_scale, found_inf, self.settings(*settings), unscale_grads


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
    """`1 - beta**step`, without the cancellation that would lose half of fp32's digits."""
    return -(step * math.log(beta)).expm1() if beta else step.new_ones(())
