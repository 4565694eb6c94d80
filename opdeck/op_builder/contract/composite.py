"""Operators that have no kernels or samples of their own, since they only call other code.

A builder lists them among its `operators`.
"""

from dataclasses import dataclass
from typing import Any

import torch

from opdeck._utils.tensors import tensors_in

from .operator import Function, Operator


@dataclass(eq=False, repr=False, kw_only=True)
class Composite(Operator):
    """An operator that is made of others, and that tracing and graphs see as one node.

    `function`, if given, is a faster implementation than the reference, for every device. Traced
    embedding lookups use a composite, since Inductor crashes on an operator whose only mutable
    argument is `None`.
    """

    function: Function | None = None

    @property
    def run(self) -> Function:
        return self.guarded(self.function or self.reference)


class Collective(Composite):
    """A composite operator that every rank of a process group calls together.

    Ranks must never take different code paths, so its reference and its `backward` serve every
    dtype, float64 included. Its tensors may be on several devices. It finds its process group by
    name, since a torch operator cannot take a Python object.
    """

    @property
    def run(self) -> Function:
        return self.reference

    def check(self, *args: Any) -> Any:
        return self.outputs(*args)

    def _call_slow_path(self, *args: Any) -> Any:
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
        if needs_grad and self.backward:
            return self.with_gradient[torch.compiler.is_compiling()](*args)
        return self.overload(*args)
