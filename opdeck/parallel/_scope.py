"""While a split module runs, its parameters are this rank's plain slices.

Between calls they are DTensors, which tell other tools how they are split. Computing on those would
cost a dispatch for each operator, and rule out the fused layers and the graphs.
"""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from opdeck._methods import NamedMethod
from opdeck._tensors import tensors_in
from opdeck._torch_internals import dispatch_modes, is_transformed, local_tensor

from ._agreement import Call, by_name
from ._local import USES, unwrapped
from ._team import Team

SCOPE = "_opdeck_scope"  # on a module: its scope, which other libraries may wrap in turn

_CHECKPOINT = "_gradient_checkpointing_func"  # on transformers' blocks

Swap = tuple[dict[str, Any], str, Any, Any]  # a table, a name, what it had and what it has


class Scope(NamedMethod):
    """A module's `forward`. The outermost call swaps all the parameters below it."""

    name = "forward"
    _KEPT: tuple[str, ...] = ("name", "team", "inner")

    def __init__(self, module: nn.Module, team: Team, name: str = "forward") -> None:
        super().__init__(module)
        self.name, self.team, self.inner = name, team, vars(module).get(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "kept": {n: getattr(self, n) for n in self._KEPT}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update(state.get("kept", {}))
        self.thread: int | None = None  # whose enclosing call has swapped its parameters
        self.originals: dict[str, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            swaps = _swap_below(self.module, self.team, None)
            result = self._run(args, kwargs)
            _restore(swaps)
            return result
        if self.thread != get_ident():
            with turn(self.team), self._on_slices():
                return self._run(args, kwargs)
        if not torch.is_grad_enabled():
            if (inner := self.inner) is not None:
                return inner(*args, **kwargs)
            return type(module := self.module).forward(module, *args, **kwargs)
        if not self.originals:
            return self._run(args, kwargs)
        # Backward runs the latest nodes first. So these reach `.grad` at once, not at its end.
        swaps = _swap(self.module, self.originals, self.team)
        try:
            return self._run(args, kwargs)
        finally:
            _restore(swaps)

    def _run(self, args: Any, kwargs: Any) -> Any:
        module = self.module
        if module.training and _CHECKPOINT in vars(module) and not is_compiling():
            stock = vars(module)[_CHECKPOINT]
            vars(module)[_CHECKPOINT] = partial(self._checkpoint, stock)
            try:
                return self._call(module, args, kwargs)
            finally:
                vars(module)[_CHECKPOINT] = stock
        return self._call(module, args, kwargs)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def _checkpoint(self, stock: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Backward runs `function` again, outside this call and the module's hooks."""
        team, positions = self.team, self.team.positions

        def run(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if team.turns.holder != get_ident():
                    stack.enter_context(turn(team))
                    stack.callback(team.end_pass)
                    team.positions = positions
                    stack.enter_context(self._on_slices())
                if positions is not None:
                    team.streams.own(tensors_in(args)[0].device)
                return function(*args, **kwargs)

        team.streams.common()  # which is the state that a checkpoint restores
        return stock(run, *args, **kwargs)

    @contextlib.contextmanager
    def _on_slices(self) -> Iterator[None]:
        covered: list[Scope] = []
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.name != "generate"):
            swaps = _swap_below(self.module, self.team, covered)
        try:
            yield
        finally:
            _restore(swaps)
            for scope in covered:
                scope.thread, scope.originals = None, {}


class Entrance(Scope):
    """The `forward` or `generate` of a whole model, where the ranks agree on the call."""

    _KEPT = (*Scope._KEPT, "about", "options")
    about: dict[str, Any]
    options: frozenset[str] = frozenset()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, team = self.module, self.team
        refuse_attentions(module, kwargs)
        if "sequence_parallel" in self.options and module.training:
            _refuse_hidden_states(module, kwargs)
        if is_compiling():
            return super().__call__(*args, **kwargs)
        turns = team.turns
        outer = turns.method if turns.holder == get_ident() else ""
        if outer == "forward" or (outer and dispatch_modes()):  # the second is a capture
            return self._run_pass(args, kwargs)
        arguments = by_name(getattr(type(module), self.name), args, kwargs)
        for name in _harmless(module, self.name):
            arguments.pop(name, None)
        about = {"the method": self.name, **self.about, "training mode": module.training}
        with turn(team, None if is_transformed() else Call(about, arguments)):
            team.end_pass()
            turns.method = self.name
            try:
                return self._run_pass(args, kwargs)
            finally:
                turns.method = outer
                team.end_pass()

    def _run_pass(self, args: Any, kwargs: Any) -> Any:
        if "loss_parallel" in self.options and self.name == "forward":
            self.team.keeps_logits_split = self.module.training and kwargs.get("labels") is not None
        return super().__call__(*args, **kwargs)


@contextlib.contextmanager
def turn(team: Team, call: Call | None = None) -> Iterator[None]:
    """Waits for other threads' calls to end; with `call`, until every rank is in that one."""
    is_outermost = team.turns.holder != get_ident()
    if is_outermost:
        team.turns.take(call.digest if call else None)
    try:
        if call:
            call.agree(team, may_wait=is_outermost)
        yield
    finally:
        if is_outermost:
            team.turns.give_back()


def _swap_below(root: nn.Module, team: Team, covered: list[Scope] | None) -> list[Swap]:
    """Adds the scopes that now need no swap of their own to `covered`."""
    kind, mesh = sys.modules["torch.distributed.tensor"].DTensor, team.mesh
    swaps: list[Swap] = []
    is_plain = covered is not None and not torch.is_grad_enabled()
    found, modules, is_complete = [], [root], True
    for module in modules:
        own, originals = module.__dict__, {}
        if children := own["_modules"]:
            modules += [child for child in children.values() if child is not None]
        for name, parameter in own["_parameters"].items():
            if type(parameter) is kind:
                if (its := parameter.device_mesh) is mesh or its == mesh:
                    originals[name] = parameter
                else:  # FSDP gathers it when its own block is called
                    is_complete = False
        if originals and is_plain and not own.get(USES):  # every pass without gradients pays this
            table = own["_parameters"]
            for name, parameter in originals.items():
                local = table[name] = local_tensor(parameter)
                swaps.append((table, name, parameter, local))
        elif originals:
            swaps += _swap(module, originals, team)
        if covered is not None and (scope := own.get(SCOPE)) and scope.thread is None:
            found.append((scope, originals))
    for scope, originals in found:
        if covered is not None and (is_complete or (originals and not scope.module._modules)):
            scope.thread, scope.originals = get_ident(), originals
            covered.append(scope)
    return swaps


def _swap(module: nn.Module, originals: dict[str, Any], team: Team) -> list[Swap]:
    table, uses, swaps = module._parameters, module.__dict__.get(USES), []
    for name, parameter in originals.items():
        local = unwrapped(parameter)
        if uses and name in uses:
            local = uses[name](local, team)
        swaps.append((table, name, table[name], local))
        table[name] = local  # type: ignore[assignment]
    return swaps


def _restore(swaps: list[Swap]) -> None:
    for table, name, before, local in swaps:
        if table.get(name) is local:  # or FSDP, for one, has put its own there
            table[name] = before


def own_method(module: nn.Module, name: str) -> Any:
    """What is set on the module itself under that name, apart from a scope."""
    method = module.__dict__.get(name)
    return method.inner if isinstance(method, Scope) else method


def _harmless(model: nn.Module, method: str) -> tuple[str, ...]:
    """The arguments in which ranks may differ, since they only add to what is returned."""
    if method == "generate":
        return ("return_dict_in_generate", "output_scores", "output_logits")
    feeds_labels = getattr(getattr(model, "config", None), "is_encoder_decoder", True)
    is_only_scored = not (feeds_labels or model.training or torch.is_grad_enabled())
    return ("return_dict", "output_hidden_states", *["labels"] * is_only_scored)


def _is_asked(model: nn.Module, kwargs: dict[str, Any], name: str) -> bool:
    return bool(kwargs.get(name, getattr(getattr(model, "config", None), name, False)))


def refuse_attentions(model: nn.Module, kwargs: dict[str, Any]) -> None:
    if _is_asked(model, kwargs, "output_attentions"):
        raise RuntimeError("output_attentions is not available: each rank has only some heads")


def _refuse_hidden_states(model: nn.Module, kwargs: dict[str, Any]) -> None:
    if _is_asked(model, kwargs, "output_hidden_states"):
        raise RuntimeError(
            "output_hidden_states is not available in training with sequence_parallel: each rank "
            "has only some positions"
        )
