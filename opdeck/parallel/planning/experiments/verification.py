"""Holds a user's policy to the module's own code, before anything is split.

Each rank's share must give the values that the whole has there, and every gradient that the ranks
find in parts must be one that they sum. A policy that fails only the second still serves inference.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.errors import VerificationError
from opdeck._utils.interrupts import is_interruption, tolerating
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import disable_dynamo
from opdeck.parallel.planning.modules import UnknownLayout, owner_of
from opdeck.parallel.planning.plan import Plan
from opdeck.parallel.planning.regions import Region

from .sample_arguments import guesses
from .simulation import Arguments, Pass, Simulation, joined
from .trial import experiment


class WrongPolicy(UnknownLayout, VerificationError):
    """The ranks would not compute what the whole module does."""


class Verifier:
    """It runs the outermost module that it can, since values by head may pass between layers."""

    def __init__(self, model: nn.Module, plan: Plan, ranks: int, *, for_codes: bool) -> None:
        self._plan, self._ranks, self._for_codes = plan, ranks, for_codes
        self._regions = [r for r in plan.regions if r.policy.verify and r.shares(ranks)]
        self._left = [region for region in self._regions if not region.is_trusted]
        self._arguments: dict[type, Arguments | None] = {}
        self._faults: dict[nn.Module, str] = {}  # by row: why its gradients would be wrong
        with experiment():
            for path, module in model.named_modules():
                if self._left:
                    self._verify(path, module)
            passed: set[tuple[type, str]] = set()
            self._pending = [(r.module, FirstCall(r, ranks, for_codes, passed)) for r in self._left]

    def attach(self) -> None:
        """A module that ran on no guess is verified on the arguments of its first call."""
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
        check = _Check(simulation, whole, path)
        try:
            check.shares_agree(arguments, like, self._ranks, for_codes=self._for_codes)
        except WrongPolicy:
            if sum(x.requires_grad for x in tensors_in(arguments)) <= 1:
                raise
            # Hidden states in the place of a mask or a scale fit the whole, and no share.
            self._arguments[type(module)] = None
            return
        unsummed, faults = check.gradients()
        self._plan.summed += [owner_of(module, name) for name in unsummed]
        self._faults.update({module.get_submodule(row): why for row, why in faults.items()})
        rows = {module.get_submodule(name) for name in whole.inputs}
        self._left = [r for r in self._left if r.module.get_submodule(r.policy.row) not in rows]


class FirstCall:
    """A hook that verifies a region, and then removes itself. Every rank comes to one verdict.

    The hooks of one model share `passed`: the class and row of each region that they verified.
    """

    def __init__(
        self, region: Region, ranks: int, for_codes: bool, passed: set[tuple[type, str]]
    ) -> None:
        self._simulation, self._row = Simulation(region.module, [region]), region.policy.row
        self._ranks, self._for_codes, self._passed = ranks, for_codes, passed
        self._skipping: set[str] = set()  # the kinds of call that do not reach the row

    @disable_dynamo
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = [*enumerate(args), *kwargs.items()]
        kind = repr([(n, v if isinstance(v, bool | str) else type(v)) for n, v in values])
        if kind in self._skipping:
            return
        autocast = torch.autocast(
            "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        )
        with experiment(), autocast:
            is_settled = self._verify(module, (args, kwargs))
        if not is_settled:
            self._skipping.add(kind)
            return
        self._passed.add((type(module), self._row))
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is self]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]

    def _verify(self, module: nn.Module, arguments: Arguments) -> bool:
        """False if the call does not reach the row."""
        floats = (t for t in tensors_in(arguments) if t.is_floating_point())
        first = next(floats, next(module.parameters()))
        like = torch.empty((), dtype=first.dtype, device=first.device)
        try:
            whole = self._simulation.run(arguments, like)
        except Exception as error:
            if is_interruption(error):
                raise
            if (type(module), self._row) in self._passed:
                return True  # an earlier layer has handed it values for this rank's heads
            raise WrongPolicy(
                f"the policy of {type(module).__name__} cannot be verified, since the whole module "
                f"does not run on its arguments: {error}. If they hold only this rank's heads, "
                "give the Policy verify=False"
            ) from error
        check = _Check(self._simulation, whole, "")
        check.shares_agree(arguments, like, self._ranks, for_codes=self._for_codes)
        unsummed, faults = check.gradients()
        for name in unsummed:
            reason = f"{name} acts on every head, and is not in `shared`"
            faults[self._row] = str(check.wrong(name, reason))
        for row, message in faults.items():
            module.get_submodule(row).register_forward_pre_hook(NoBackward(message))
        return self._row in whole.inputs


class NoBackward:
    """A hook on the row of a region whose outputs are right, and whose gradients would not be."""

    backward_only = is_replayable = True

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].requires_grad and torch.is_grad_enabled():
            self._watch(args[0])

    @disable_dynamo
    def _watch(self, x: Tensor) -> None:
        x.register_hook(self._refuse)

    def _refuse(self, grad: Tensor) -> None:
        raise WrongPolicy(self.message)


def _attempt(simulation: Simulation, arguments: Arguments, like: Tensor) -> Pass | None:
    with tolerating(Exception):
        whole = simulation.run(arguments, like)
        inputs = (x for calls in whole.inputs.values() for x in calls if x.numel())
        return None if any(x.isnan().all() for x in inputs) else whole
    return None  # it takes other arguments


class _Check:
    """The whole pass of a simulation, whose module is at `path` in the model."""

    def __init__(self, simulation: Simulation, whole: Pass, path: str) -> None:
        self._simulation, self._whole, self._path = simulation, whole, path
        regions = simulation.regions
        self.rows = {joined(at, region.policy.row): n for n, (at, region) in enumerate(regions)}
        self._by_head: set[int] = set()  # the outputs, such as attention's weights

    def shares_agree(
        self, arguments: Arguments, like: Tensor, ranks: int, *, for_codes: bool
    ) -> None:
        regions = [region for _, region in self._simulation.regions]
        each: Any = [region.shares(ranks, for_codes=for_codes) for region in regions]
        for rank, shares in enumerate(zip(*each, strict=True)):
            try:
                part = self._simulation.run(arguments, like, shares, ranks)
            except Exception as error:
                if is_interruption(error):
                    raise
                raise self.wrong("", f"it fails on rank {rank}'s share: {error}") from error
            for name in {**self._whole.inputs, **part.inputs}:
                expected = self._whole.inputs.get(name, [])
                if (number := self.rows.get(name)) is not None:
                    start, stop = (edge * regions[number].head_size for edge in shares[number])
                    expected = [x[..., start:stop] for x in expected]
                if not _are_close(part.inputs.get(name, []), expected):
                    raise self.wrong(name, f"on rank {rank}, {name} would get other values")
            self._require_the_same_outputs(part, rank)

    def _require_the_same_outputs(self, part: Pass, rank: int) -> None:
        outputs = zip(tensors_in(part.output), tensors_in(self._whole.output), strict=True)
        for number, (ours, theirs) in enumerate(outputs):
            if number and ours.shape != theirs.shape:
                self._by_head.add(number)
            elif not _are_close([ours], [theirs]):
                raise self.wrong("", f"on rank {rank}, it would return other values")

    def gradients(self) -> tuple[list[str], dict[str, str]]:
        """The parameters whose gradients need a sum; and by row, a fault that no sum mends."""
        whole, regions = self._whole, self._simulation.regions
        outputs = [t for n, t in enumerate(tensors_in(whole.output)) if n not in self._by_head]
        others = [calls for name, calls in whole.inputs.items() if name not in self.rows]
        outside = _sources(whole, tensors_in([outputs, others]))
        declared = {name for path, region in regions for name in _declared(path, region)}
        parameters = dict(self._simulation.module.named_parameters(remove_duplicate=False))
        found: set[str] = set()
        faults: dict[str, str] = {}
        for row, number in self.rows.items():
            path, region = regions[number]
            if region.is_trusted:
                continue
            for name in sorted(outside.intersection(_declared(path, region))):
                faults[row] = f"{name} is also used outside the way to {row}"
            for name in sorted(_sources(whole, whole.inputs.get(row, [])) - declared):
                if name in outside or name not in parameters:
                    faults[row] = f"{name} reaches {row} past the columns"
                else:
                    found.add(name)
        return sorted(found), {
            row: str(self.wrong(row, f"{reason}, so gradients would be wrong"))
            for row, reason in faults.items()
        }

    def wrong(self, name: str, reason: str) -> WrongPolicy:
        """Blames the user's region that holds the layer of that name, or else the first."""
        suspects = [pair for pair in self._simulation.regions if not pair[1].is_trusted]
        holders = [pair for pair in suspects if name.startswith(f"{pair[0]}.")]
        path = (holders[-1] if holders else suspects[0])[0]
        where = joined(self._path, path).rstrip(".") or "the model"
        kinds = dict.fromkeys(type(r.module).__name__ for _, r in holders[-1:] or suspects)
        return WrongPolicy(f"the policy for {' or '.join(kinds)} is wrong, as at {where}: {reason}")


def _declared(path: str, region: Region) -> Iterator[str]:
    """The leaves whose gradients the policy provides for."""
    policy = region.policy
    yield from (joined(path, name) for name in (*policy.columns, *policy.per_head))
    for name in policy.shared:
        shared = region.module.get_submodule(name)
        yield from (key for key, _ in shared.named_parameters(joined(path, name)))


def _sources(found: Pass, results: list[Tensor]) -> set[str]:
    """The leaves that the results' gradients would reach."""
    nodes: list[Any] = [tensor.grad_fn for tensor in results if tensor.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        nodes += earlier
    leaves = (getattr(node, "variable", None) for node in nodes)
    return {found.leaves[leaf] for leaf in leaves if leaf in found.leaves}


def _are_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    for ours, theirs in zip(actual, expected, strict=True):
        rounding = 8 * torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0.0
        tolerance = max(1e-4, rounding)
        if not torch.allclose(ours, theirs, tolerance, tolerance, equal_nan=True):
            return False
    return True
