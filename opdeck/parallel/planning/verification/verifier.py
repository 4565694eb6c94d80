"""Verifies users' policies before anything is sharded.

Each rank must compute its part of the unsharded module's values, and every gradient that is partial
on a rank must be all-reduced. A policy that fails only the second check still allows inference.
"""

from itertools import chain

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import tensors_in
from opdeck.parallel.planning.modules import owner_of
from opdeck.parallel.planning.plan import Plan
from opdeck.parallel.planning.tracing.trace import Arguments, experiment

from .comparison import Comparison, WrongPolicy
from .hooks import FirstCall, NoBackward
from .sample_arguments import guesses
from .simulation import Pass, Simulation, meta_copy


class Verifier:
    """Runs the outermost module that it can, since per-head values may pass between layers."""

    def __init__(self, model: nn.Module, plan: Plan, ranks: int, *, for_quantization: bool) -> None:
        self._plan, self._ranks, self._for_quantization = plan, ranks, for_quantization
        self._regions = [r for r in plan.regions if r.policy.verify and r.head_ranges(ranks)]
        self._left = [region for region in self._regions if not region.is_trusted]
        self._arguments: dict[type, Arguments | None] = {}  # None if no guess runs that class
        self._faults: dict[nn.Module, str] = {}  # by row: why its gradients would be wrong
        with experiment():
            for path, module in model.named_modules():
                if self._left:
                    self._verify(path, module)
            passed: set[tuple[type, str]] = set()
            self._pending = [
                (
                    r.module,
                    FirstCall(meta_copy(r.module), r.policy, ranks, for_quantization, passed),
                )
                for r in self._left
            ]

    def attach(self) -> None:
        """Adds the hooks that refuse a backward pass, or verify a module at its first call."""
        for module, hook in self._pending:
            module.register_forward_pre_hook(hook, with_kwargs=True)
        for row, message in self._faults.items():
            row.register_forward_pre_hook(NoBackward(message))

    def _verify(self, path: str, module: nn.Module) -> None:
        parts = set(module.modules())
        left = [region for region in self._left if region.module in parts]
        if not left or self._arguments.get(type(module), ()) is None:
            return
        simulation = Simulation(module, self._regions)
        like = torch.empty((), dtype=torch.float32)
        known = self._arguments.get(type(module))
        for arguments in chain([known] if known else [], guesses(module, left)):
            if (whole := _attempt(simulation, arguments, like)) is not None:
                break
        else:
            self._arguments[type(module)] = None
            return
        self._arguments[type(module)] = arguments
        comparison = Comparison(simulation, whole, path)
        try:
            comparison.check_values(
                arguments, like, self._ranks, for_quantization=self._for_quantization
            )
        except WrongPolicy:
            if sum(x.requires_grad for x in tensors_in(arguments)) <= 1:
                raise
            # The guess may be at fault: hidden states given for a mask fit only unsharded.
            self._arguments[type(module)] = None
            return
        unsummed, faults = comparison.gradients()
        self._plan.summed += [owner_of(module, name) for name in unsummed]
        self._faults.update({module.get_submodule(row): why for row, why in faults.items()})
        rows = {module.get_submodule(name) for name in whole.inputs}
        self._left = [r for r in self._left if r.module.get_submodule(r.policy.row) not in rows]


def _attempt(simulation: Simulation, arguments: Arguments, like: Tensor) -> Pass | None:
    with tolerating(Exception):
        whole = simulation.run(arguments, like)
        inputs = (x for calls in whole.inputs.values() for x in calls if x.numel())
        return None if any(x.isnan().all() for x in inputs) else whole
    return None  # it takes other arguments
