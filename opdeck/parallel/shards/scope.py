"""While a split module runs, its own parameters are this rank's plain shards.

Between calls they are DTensors, which tell other tools how they are split. Computing on those would
cost a dispatch for each operator, and rule out the fused layers and the graphs.
"""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from opdeck._utils.methods import WrappingMethod
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import dispatch_modes, is_transformed, local_tensor
from opdeck.parallel.collectives.agreement import Call, by_name
from opdeck.parallel.collectives.arguments import harmless, refuse_attentions, refuse_hidden_states
from opdeck.parallel.collectives.compiled import agree_in_graph
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.collectives.same_loss import watch_gradients
from opdeck.parallel.layers.adapters import is_adapter, unmerge_disabled
from opdeck.parallel.layers.linear import Row, layer_hook

from .local import USES
from .migration import migrate
from .spec import CUTS, shard_specs_of
from .swaps import Shards, Swap, Tied, dtensor_class, local_of, restore, swap_in

SCOPE = "_opdeck_scope"  # on a module: its scope, which other libraries may wrap in turn

_END = {"the point in the call": "its end"}
_CHECKPOINT = "_gradient_checkpointing_func"  # on transformers' blocks


class Scope(WrappingMethod):
    """A module's `forward`. The outermost call swaps all the parameters below it."""

    name = "forward"
    _KEPT: tuple[str, ...] = ("name", "team", "inner", "holders")
    holders: tuple[str, ...] | None  # the paths of the modules whose shards its code sees

    def __init__(self, module: nn.Module, team: TensorParallelGroup, name: str = "forward") -> None:
        super().__init__(module)
        self.name, self.team, self.inner = name, team, vars(module).get(name)
        self.holders = _holders_in(module)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "kept": {n: getattr(self, n) for n in self._KEPT}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.holders = None  # release 47f9230 pickled none
        vars(self).update(state.get("kept", {}))
        if "kept" in state and self.holders is None:
            migrate(state["module"], self.team)
        self.shards = Shards()
        self.thread: int | None = None  # whose enclosing call has swapped its parameters
        self.originals: dict[str, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or self.thread != get_ident():
            return self._run_outermost(args, kwargs)
        if torch.is_grad_enabled():
            # Backward runs the latest nodes first. So these reach `.grad` at once, not at its end.
            swaps = swap_in(self.module, self.originals, self.team)
            if self.holders != ():
                swaps += self._show()
            return self._run_with(swaps, args, kwargs) if swaps else self._run(args, kwargs)
        module, inner = self.module, self.inner
        if (holders := self.holders) == ("",):  # a layer, which every pass has hundreds of
            swaps = self.shards.show(module, self.team)
        else:
            swaps = [] if holders == () else self._show()
        try:
            if inner is not None:
                return inner(*args, **kwargs)
            return type(module).forward(module, *args, **kwargs)
        finally:
            if swaps:
                restore(swaps)

    def _run_outermost(self, args: Any, kwargs: Any) -> Any:
        if is_compiling():
            self.team.has_compiled_parts = True
            swaps = _swap_below(self.module, self.team, None) + self._show()
            result = self._run(args, kwargs)
            restore(swaps)
            return result
        with holding_lock(self.team), self._on_slices():
            return self._run_with(self._show(), args, kwargs)

    def _show(self) -> list[Swap]:
        """Puts the shards that this module's code computes on into their tables."""
        module, swaps = self.module, []
        if self.holders is None:
            self.holders = _holders_in(module)
        for path in self.holders:
            holder = module.get_submodule(path) if path else module
            if scope := holder.__dict__.get(SCOPE):
                swaps += scope.shards.show(holder, self.team)
        return swaps

    def _run_with(self, swaps: list[Swap], args: Any, kwargs: Any) -> Any:
        try:
            return self._run(args, kwargs)
        finally:
            restore(swaps)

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
                    stack.enter_context(holding_lock(team))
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
            restore(swaps)
            for scope in covered:
                scope.thread, scope.originals = None, {}


class Entrance(Scope):
    """The `forward` or `generate` of a whole model, where the ranks agree on the call."""

    _KEPT = (*Scope._KEPT, "about", "options")
    about: dict[str, Any]
    options: frozenset[str] = frozenset()
    _adapters: "list[weakref.ref[nn.Module]] | None" = None  # adding one makes new scopes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, team = self.module, self.team
        refuse_attentions(module, kwargs)
        if "sequence_parallel" in self.options and module.training:
            refuse_hidden_states(module, kwargs)
        if is_compiling():
            return self._compiled(args, kwargs)
        turns = team.turns
        outer = turns.method if turns.holder == get_ident() else ""
        if outer == "forward" or (outer and dispatch_modes()):  # the second is a capture
            output = self._run_pass(args, kwargs)
            # A loss may start at an inner model's output, which is the last of `hidden_states`.
            return watch_gradients(output, team) if torch.is_grad_enabled() else output
        call = None if is_transformed() else Call(*self._described(args, kwargs))
        with holding_lock(team, call):
            team.end_pass()
            if self._adapters is None:
                self._adapters = [weakref.ref(m) for m in module.modules() if is_adapter(m)]
            if self._adapters and not outer:
                unmerge_disabled(reference() for reference in self._adapters)
            turns.method = self.name
            try:
                if call is None:
                    return self._run_pass(args, kwargs)
                return self._checked(self._run_pass(*call.as_on_first_rank(args, kwargs)))
            finally:
                turns.method = outer
                team.end_pass()

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        team = self.team
        if team.turns.method == "forward":  # the ranks have agreed on the call around this one
            return super().__call__(*args, **kwargs)
        agree_in_graph(team, *self._described(args, kwargs))
        output = super().__call__(*args, **kwargs)
        if self.module.training:
            agree_in_graph(team, _END, {})
        return watch_gradients(output, team) if torch.is_grad_enabled() else output

    def _described(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        module = self.module
        arguments = by_name(getattr(type(module), self.name), args, kwargs)
        for name in harmless(module, self.name):
            arguments.pop(name, None)
        return {"the method": self.name, **self.about, "training mode": module.training}, arguments

    def _checked(self, output: Any) -> Any:
        """What may part the ranks after they have agreed on the call."""
        team = self.team
        if self.name == "generate":  # one rank may have a logits processor of its own
            tokens = getattr(output, "sequences", output)
            if isinstance(tokens, Tensor):
                Call({"the generated tokens": tokens}, {}).agree(team, may_wait=False)
            return output
        if team.has_compiled_parts and self.module.training:
            Call(_END, {}).agree(team, may_wait=False, is_compiled=True)
        return watch_gradients(output, team) if torch.is_grad_enabled() else output

    def _run_pass(self, args: Any, kwargs: Any) -> Any:
        if "loss_parallel" in self.options and self.name == "forward":
            self.team.keeps_logits_split = self.module.training and kwargs.get("labels") is not None
        return super().__call__(*args, **kwargs)


@contextlib.contextmanager
def holding_lock(team: TensorParallelGroup, call: Call | None = None) -> Iterator[None]:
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


def _holders_in(module: nn.Module) -> tuple[str, ...]:
    """The module itself, if it has shards, and the tables by head that its code reads."""

    def has_row(part: nn.Module) -> bool:
        return any(isinstance(layer_hook(layer), Row) for layer in part.modules())

    parts = dict(module.named_modules())
    of_layers = {id(p) for part in parts.values() if layer_hook(part) for p in part.parameters()}

    def sees(path: str, part: nn.Module) -> bool:
        if layer_hook(part) is not None:
            return not path
        # One that is only tied to a layer's, as BERT's output bias is, is no table.
        if all(id(part._parameters[name]) in of_layers for name in shard_specs_of(part)):
            return False
        child = module.get_submodule(path.partition(".")[0])
        return not path or (has_row(module) and not has_row(child))

    return tuple(path for path, part in parts.items() if shard_specs_of(part) and sees(path, part))


def _swap_below(
    root: nn.Module, team: TensorParallelGroup, covered: list[Scope] | None
) -> list[Swap]:
    """Adds the scopes that now need no swap of their own to `covered`.

    That is None in a compiled call, where a sharded weight stays a DTensor outside its layer.
    """
    kind, mesh = dtensor_class(), team.mesh
    swaps: list[Swap] = []
    tied: Tied = {}
    is_plain = covered is not None and not torch.is_grad_enabled()
    found, modules, is_complete = [], [root], True
    for module in modules:
        own, placed, originals = module.__dict__, [], {}
        if children := own["_modules"]:
            modules += [child for child in children.values() if child is not None]
        table, scope = own["_parameters"], own.get(SCOPE)
        for name, parameter in table.items():
            if type(parameter) is kind:
                if (its := parameter.device_mesh) is mesh or its == mesh:
                    placed.append((name, parameter))
                else:  # FSDP gathers it when its own block is called
                    is_complete = False
        for name, parameter in placed:
            is_cut = CUTS in own and name in own[CUTS]
            is_hidden = scope is not None if is_cut else not parameter.placements[0].is_replicate()
            if is_hidden and covered is None:
                continue
            if is_plain and USES not in own:  # every pass without gradients pays this
                local = local_tensor(parameter)
            elif is_hidden and USES not in own and not team.has_compiled_parts:
                local = parameter  # its layer unwraps it
            else:
                local = local_of(module, name, parameter, team)
            if is_hidden:
                shards = Shards() if scope is None else scope.shards
                swaps += shards.hide(module, name, local, team, tied)
            else:
                table[name] = local
                swaps.append((table, name, parameter, local))
            if not is_hidden or (scope and is_cut and "" in (scope.holders or ())):
                originals[name] = parameter
        if covered is not None and scope is not None and scope.thread is None:
            found.append((scope, originals))
    for scope, originals in found:
        if covered is not None and (is_complete or (originals and not scope.module._modules)):
            scope.thread, scope.originals = get_ident(), originals
            covered.append(scope)
    return swaps


def own_method(module: nn.Module, name: str) -> Any:
    """What is set on the module itself under that name, apart from a scope."""
    method = module.__dict__.get(name)
    return method.inner if isinstance(method, Scope) else method
