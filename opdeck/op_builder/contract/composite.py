"""Operators that have no kernel of their own, since they only call other code."""

from dataclasses import dataclass
from typing import Any

import torch

from opdeck._utils.tensors import tensors_in

from .operator import Function, Operator


@dataclass(eq=False, repr=False, kw_only=True)
class Composite(Operator):
    """An operator that is made of others, and that tracing and graphs see as one.

    `function` runs it on every device, if it is to be something quicker than its reference.
    """

    function: Function | None = None

    @property
    def run(self) -> Function:
        return self.guarded(self.function or self.reference)


class Collective(Composite):
    """A composite operator that every rank of a process group calls together.

    Ranks must never take different paths, so its reference and its `backward` serve every dtype,
    float64 included. Its tensors may be on several devices.
    """

    @property
    def run(self) -> Function:
        return self.reference

    def check(self, *args: Any) -> Any:
        return self.outputs(*args)

    def _call_with_care(self, *args: Any) -> Any:
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
        if needs_grad and self.backward:
            return self.with_gradient[torch.compiler.is_compiling()](*args)
        return self.overload(*args)
