"""One call of a rule's operators, which can be checked before it is run."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from opdeck._utils.torch_internals import below_autograd
from opdeck.op_builder.checks import require
from opdeck.op_builder.contract.declaration import DEFINED
from opdeck.op_builder.selection.dispatch import has_kernel

from . import stock
from .operators import Operators
from .reference import trust_ratios
from .rule import FIRST_PASS, SECOND_PASS

_ONE_LAYOUT = "has one layout"  # a key in the operator's CallCache


class Update:
    """`lists` follow the rule's `list_names`, and `settings` has the fields of its settings.

    If all the state in `lists` is a view of a few flat tensors, `packed` has those.
    `all_reduce_norms` sums the squared norms over the ranks in place, for a rule that needs norms.
    """

    def __init__(
        self,
        operators: Operators,
        lists: Sequence[Sequence[Tensor]],
        settings: dict[str, Any],
        *,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        unscale_grads: bool = False,
        packed: tuple[Tensor, ...] | None = None,
        all_reduce_norms: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.lists, self._packed, self._all_reduce_norms = lists, packed, all_reduce_norms
        params, rule, has_offsets = lists[0], operators.rule, bool(lists[-2])
        self._rule = rule
        self._on_lists, self._on_pack = operators.lists[has_offsets], operators.packed[has_offsets]
        self._given = lists if has_offsets else (*lists[:-2], lists[-1])
        self.device = device = params[0].device if params else torch.device("cpu")
        lr, lr_scale = settings["lr"], None
        if isinstance(lr, Tensor) and (lr.device == device or not lr.is_cpu):
            # The kernel reads the tensor, so the host does not wait and a captured graph sees
            # changes.
            lr, lr_scale = 1.0, lr
        scalars: tuple[Any, ...] = (lr_scale, grad_scale, found_inf)
        self.scalars = [_as_scalar(t, device) for t in scalars]
        self.unscale_grads = unscale_grads and grad_scale is not None
        kinds, given = rule.settings.__annotations__, {**settings, "lr": lr}
        self._settings: dict[str, Any] = {
            name: _checked(name, given[name], kinds[name]) for name in kinds if name in given
        }
        if rule.direction:
            squares = torch.zeros(len(params), 2, dtype=torch.float32, device=device)
            self._settings |= {"squares": squares, "passes": FIRST_PASS | SECOND_PASS}

    def check(self) -> None:
        """Raise whatever `run` would, and change nothing."""
        if self.device.type == "cpu":
            # With `found_inf` set, the kernel only runs its checks, which are faster than Python's.
            self._call([*self.scalars[:2], torch.ones((), dtype=torch.float32, device="cpu")])
        else:
            self._on_lists.check_once(*self._given, *self._options(self.scalars))

    def run(self) -> None:
        if self._all_reduce_norms is None:
            self._call(self.scalars)
        else:
            self._call(self.scalars, passes=FIRST_PASS)
            self._all_reduce_norms(self._settings["squares"])
            self._call(self.scalars, passes=SECOND_PASS)
        if torch.compiler.is_compiling():  # the compiler counts writes itself
            return
        # Autograd saves parameters and gradients, but not state. Marking that too would add 10%.
        increment_version(self.lists[0])
        if self.unscale_grads:
            increment_version(self.lists[1])

    def trust_ratios(self) -> Tensor:
        """Those of the step that was run."""
        return trust_ratios(*(self._settings[n] for n in ("squares", "min_ratio", "max_ratio")))

    def _options(self, scalars: Sequence[Tensor | None], **changes: Any) -> tuple[Any, ...]:
        return (*scalars, *{**self._settings, **changes}.values(), self.unscale_grads)

    def _call(self, scalars: Sequence[Tensor | None], **changes: Any) -> None:
        rest = self._options(scalars, **changes)
        try:
            # This skips autograd's fallback, which would walk through every tensor.
            dispatch_guard = nullcontext if torch.compiler.is_compiling() else below_autograd
            with torch.no_grad(), dispatch_guard():
                if self._packed:
                    self._on_pack(*self.lists[:2], *self._packed, *rest)
                    return
                if not any(len(tensors) for tensors in self.lists):
                    return
                if self.device.type == "cpu" or not self._try_torchs_step(rest):
                    self._on_lists(*self._given, *rest)
        except NotImplementedError:  # as the dispatcher raises for a sparse tensor
            self._on_lists.check(*self._given, *rest)
            raise

    def _try_torchs_step(self, options: tuple[Any, ...]) -> bool:
        """Run torch's own fused step, if it suits the call and the device has no kernel of ours."""
        rule, operator = self._rule, self._on_lists
        if torch.compiler.is_compiling() or any(scalar is not None for scalar in options[:3]):
            return False
        builder = DEFINED[f"{operator.overload.namespace}::{rule.name}"]
        if rule.in_torch is None or has_kernel(builder, operator.name, self.device.type):
            return False
        cache = operator.check_once(*self._given, *options)
        call = rule.parsed((*self._given, *options), has_offsets=bool(self.lists[-2]))
        if _ONE_LAYOUT not in cache:
            cache[_ONE_LAYOUT] = stock.has_one_layout(call)
        return cache[_ONE_LAYOUT] and stock.take_step(rule, call)


def _as_scalar(value: Tensor | None, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    # A copy to the host must have finished before a CPU kernel reads it.
    return value.detach().to(device, torch.float32, non_blocking=device.type != "cpu")


def _checked(name: str, value: float | Tensor, kind: type[float]) -> float:
    # A schedule that ends at zero can round to just below it, so a negative rate is let through.
    value = kind(value)
    require(
        -math.inf < value < math.inf or name == "max_ratio", name, " must be finite, not ", value
    )
    return value


def check_betas(betas: Sequence[float | Tensor]) -> dict[str, float]:
    """Check `betas`, and return them under their names in a rule's settings."""
    require(len(betas) == 2, "betas must be two numbers, not ", betas)
    beta1, beta2 = (float(beta) for beta in betas)
    require(0 <= beta1 < 1 and 0 <= beta2 < 1, "betas must lie in [0, 1), not ", (beta1, beta2))
    return {"beta1": beta1, "beta2": beta2}
