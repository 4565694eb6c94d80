"""Sequence parallelism: in training, each rank takes some positions through a block's norms.

A block's attention and feed-forward modules gather the positions, and their sums scatter them
again. That moves as many bytes as an all-reduce, and divides what is kept for backward.
"""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.interrupts import tolerating
from opdeck._utils.module_copies import structure_key
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tree_map_only
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.planning.experiments.harness import Rig, assert_same, first_tensor
from opdeck.parallel.planning.experiments.trial import TOKENS, Trial, experiment
from opdeck.parallel.planning.modules import UnknownLayout, find, is_linear
from opdeck.parallel.planning.plan import Plan
from opdeck.parallel.shards.local import Use, set_use
from opdeck.parallel.shards.spec import divide

from .linear import Hook, changed_input


class Stack:
    """A model's blocks, and for each the children that need every position.

    A child maps to its row if that ends it, and otherwise to None.
    """

    def __init__(self, model: nn.Module, plan: Plan, trial: Trial, ranks: int) -> None:
        self._trial, self._layers = trial, plan.layers
        self._regions = {r.module: r for r in plan.regions if r.shares(ranks)}
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and self._is_split(m)]
        outermost = [m for m in lists if not any(m in [*n.modules()][1:] for n in lists)]
        if len(outermost) != 1 or any(len(trial.calls.get(b, ())) != 1 for b in outermost[0]):
            raise _refusal(model, "it is not one stack of blocks that a trial on token ids runs")
        self.blocks = list(outermost[0])
        self._require_a_chain(model)
        verdicts: dict[Any, dict[str, str | None]] = {}
        self.children = []
        for block in self.blocks:
            if (key := tuple(map(structure_key, block.modules()))) not in verdicts:
                verdicts[key] = self._checked_children(model, block)
            self.children.append(verdicts[key])

    def attach(self, team: TensorParallelGroup) -> None:
        for block, children in zip(self.blocks, self.children, strict=True):
            _Block(team, block is self.blocks[0], block is self.blocks[-1]).attach(block)
            for name, row in children.items():
                _Gathering(team, ends_in_row=row is not None).attach(block.get_submodule(name))
            for path, module in block.named_modules():
                for name in module._parameters if path.partition(".")[0] not in children else ():
                    set_use(module, name, Use(during="positions"))

    def _is_split(self, module: nn.Module) -> bool:
        return not self._layers.isdisjoint(module.modules())

    def _require_a_chain(self, model: nn.Module) -> None:
        calls = [self._trial.calls[block][0] for block in self.blocks]
        inputs = [_hidden_states(call.args, call.kwargs) for call in calls]
        outputs = [first_tensor(call.output) for call in calls]
        if any(x is not y for x, y in zip(inputs[1:], outputs, strict=False)):
            raise _refusal(model, "it changes its hidden states between blocks")
        if any(x.dim() < 3 or x.shape[1] != TOKENS for x in inputs):
            raise _refusal(model, "its hidden states are not [batch, positions, width]")
        if any(getattr(module, "layerdrop", 0) for module in model.modules()):
            raise _refusal(model, "it skips blocks at random")

    def _checked_children(self, model: nn.Module, block: nn.Module) -> dict[str, str | None]:
        names = [n for n, child in block.named_children() if self._is_split(child)]
        mixing = [n for n, child in block.named_children() if any(map(is_linear, child.modules()))]
        names = list(dict.fromkeys(names + mixing))
        outside = [m for n, m in block.named_modules() if n.partition(".")[0] not in names]
        children = {name: self._closing_row(block.get_submodule(name)) for name in names}
        is_known = block not in self._regions and self._trial.read.isdisjoint(outside)
        if is_known:
            for choice in (children, dict.fromkeys(children)):
                if self._treats_positions_alone(block, choice):
                    return choice
        raise _refusal(model, f"its {type(block).__name__} does not treat each position alone")

    def _closing_row(self, child: nn.Module) -> str | None:
        if (region := self._regions.get(child)) is None:
            return None
        policy = region.policy
        named = (*policy.columns, policy.row, *policy.shared)
        parts = {p for name in named for p in find(child, name).parameters()}
        parts.update(find(child, name) for name in policy.per_head)
        return policy.row if parts.issuperset(child.parameters()) else None

    def _treats_positions_alone(self, block: nn.Module, children: dict[str, str | None]) -> bool:
        given = [name if row is None else f"{name}.{row}" for name, row in children.items()]
        columns = [
            f"{name}.{column}"
            for name, row in children.items()
            if row is not None
            for column in self._regions[block.get_submodule(name)].policy.columns
        ]
        with experiment(), tolerating(Exception):
            torch.default_generator.manual_seed(0)
            _assert_separable(Rig(self._trial, block, given + columns), list(children), given)
            return True
        return False  # whatever it computes, it needs other positions


def _assert_separable(rig: Rig, children: list[str], given: list[str]) -> None:
    """Runs the block on all the positions, and then on some while its children see all."""
    received: dict[str, Tensor] = {}

    def run(part: slice) -> Tensor:
        def gather(name: str, x: Tensor) -> Tensor:
            assert_same(x, received.setdefault(name, x.clone())[:, part])
            return received[name].clone()

        def prepare(twin: nn.Module) -> None:
            for name in children:
                twin.get_submodule(name).register_forward_pre_hook(
                    lambda _, *call, name=name: changed_input(call, lambda x: gather(name, x)),
                    with_kwargs=True,
                )

        def cut(x: Tensor) -> Tensor:
            return x[:, part]

        outputs = {name: _changed_output(rig.outputs[name], cut) for name in given}
        return first_tensor(rig.run(outputs, {}, changed_input(rig.arguments, cut), prepare).output)

    whole = run(slice(None))
    for part in (slice(2), slice(2, None)):
        assert_same(run(part), whole[:, part])


class _Block(Hook):
    def __init__(self, team: TensorParallelGroup, is_first: bool, is_last: bool) -> None:
        super().__init__(team)
        self.is_first, self.is_last = is_first, is_last

    def before(self, block: nn.Module, x: Tensor) -> Tensor:
        team = self.team
        is_in_pass = not self.is_first and team.turns.method != ""
        if is_in_pass and block.training != (team.last_positions is not None):
            raise RuntimeError("sequence_parallel needs all the blocks in one mode, train or eval")
        if not block.training:
            team.positions = team.last_positions = None
            return x
        if is_in_pass:
            team.positions = team.last_positions
        else:  # or activation checkpointing runs this block again
            counts = [[x.shape[1]]] if self.is_first else team.exchange([x.shape[1]])
            team.positions = team.last_positions = divide(sum(n for (n,) in counts), team.size)
        team.scatters = False
        team.streams.own(x.device)
        return team.own_positions(x) if self.is_first else x

    def after(self, block: nn.Module, y: Any) -> Any:
        team = self.team
        if block.training:
            team.streams.common()
            y = _changed_output(y, team.all_positions) if self.is_last else y
            team.positions = None
        return y


class _Gathering(Hook):
    def __init__(self, team: TensorParallelGroup, *, ends_in_row: bool) -> None:
        super().__init__(team)
        self.ends_in_row = ends_in_row

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        team = self.team
        if team.positions is None:
            return x
        team.streams.common()
        team.scatters = self.ends_in_row
        return team.all_positions(x)

    def after(self, module: nn.Module, y: Any) -> Any:
        team = self.team
        if team.positions is None:
            return y
        team.streams.own(first_tensor(y).device)
        team.scatters = False
        return y if self.ends_in_row else _changed_output(y, team.own_positions)


def _hidden_states(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values())))


def _changed_output(output: Any, change: Any) -> Any:
    first = tensors_in(output)[0]
    return tree_map_only(Tensor, lambda x: change(x) if x is first else x, output)


def _refusal(model: nn.Module, reason: str) -> UnknownLayout:
    return UnknownLayout(f"sequence_parallel does not fit {type(model).__name__}: {reason}")
