"""Finds the stack of blocks for sequence parallelism, and checks that they allow it."""

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.objects.module_copies import structure_key
from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.parallel.layers.base import changed_input, input_name
from opdeck.parallel.layers.sequence import NeedsAllPositions, SequenceParallelBlock, changed_output
from opdeck.parallel.planning.modules import UnknownLayout, find, is_linear
from opdeck.parallel.planning.plan import Plan
from opdeck.parallel.planning.tracing.harness import Harness, assert_same, first_tensor
from opdeck.parallel.planning.tracing.trace import TOKENS, Trace, experiment
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.state import set_partial_use


class BlockStack:
    """A model's blocks, and for each block the children that need every position.

    `children` maps each child's name to the row that produces its output, or to None if there is
    none.
    """

    def __init__(self, model: nn.Module, plan: Plan, trace: Trace, ranks: int) -> None:
        self._trace, self._layers = trace, plan.layers
        self._regions = {r.module: r for r in plan.regions if r.head_ranges(ranks)}
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and self._is_sharded(m)]
        outermost = [m for m in lists if not any(m in [*n.modules()][1:] for n in lists)]
        if len(outermost) != 1 or any(len(trace.calls.get(b, ())) != 1 for b in outermost[0]):
            raise _refusal(model, "it is not one stack of blocks that a trace on token ids runs")
        self.blocks = list(outermost[0])
        self._require_a_chain(model)
        verdicts: dict[object, dict[str, str | None]] = {}
        self.children = []
        for block in self.blocks:
            if (key := tuple(map(structure_key, block.modules()))) not in verdicts:
                verdicts[key] = self._checked_children(model, block)
            self.children.append(verdicts[key])

    def attach(self, group: TensorParallelGroup) -> None:
        for block, children in zip(self.blocks, self.children, strict=True):
            is_first, is_last = block is self.blocks[0], block is self.blocks[-1]
            SequenceParallelBlock(group, is_first, is_last).attach(block)
            for name, row in children.items():
                child = block.get_submodule(name)
                NeedsAllPositions(group, ends_in_row=row is not None).attach(child)
            for path, module in block.named_modules():
                if path.partition(".")[0] not in children:
                    for name in module._parameters:
                        set_partial_use(module, name, PartialUse(during="positions"), group)

    def _is_sharded(self, module: nn.Module) -> bool:
        return not self._layers.isdisjoint(module.modules())

    def _require_a_chain(self, model: nn.Module) -> None:
        calls = [self._trace.calls[block][0] for block in self.blocks]
        inputs = [
            _hidden_states(block, call.args, call.kwargs)
            for block, call in zip(self.blocks, calls, strict=True)
        ]
        outputs = [first_tensor(call.output) for call in calls]
        if any(x is not y for x, y in zip(inputs[1:], outputs, strict=False)):
            raise _refusal(model, "it changes its hidden states between blocks")
        if any(x.dim() < 3 or x.shape[1] != TOKENS for x in inputs):
            raise _refusal(model, "its hidden states are not [batch, positions, width]")
        if any(getattr(module, "layerdrop", 0) for module in model.modules()):
            raise _refusal(model, "it skips blocks at random")

    def _checked_children(self, model: nn.Module, block: nn.Module) -> dict[str, str | None]:
        names = [n for n, child in block.named_children() if self._is_sharded(child)]
        mixing = [n for n, child in block.named_children() if any(map(is_linear, child.modules()))]
        names = list(dict.fromkeys(names + mixing))
        outside = [m for n, m in block.named_modules() if n.partition(".")[0] not in names]
        children = {name: self._closing_row(block.get_submodule(name)) for name in names}
        is_known = block not in self._regions and self._trace.read.isdisjoint(outside)
        if is_known:
            for choice in (children, dict.fromkeys(children)):
                if self._is_position_wise(block, choice):
                    return choice
        raise _refusal(model, f"its {type(block).__name__} does not treat positions independently")

    def _closing_row(self, child: nn.Module) -> str | None:
        if (region := self._regions.get(child)) is None:
            return None
        policy = region.policy
        named = (*policy.columns, policy.row, *policy.shared)
        parts = {p for name in named for p in find(child, name).parameters()}
        parts.update(find(child, name) for name in policy.per_head)
        return policy.row if parts.issuperset(child.parameters()) else None

    def _is_position_wise(self, block: nn.Module, children: dict[str, str | None]) -> bool:
        given = [name if row is None else f"{name}.{row}" for name, row in children.items()]
        columns = [
            f"{name}.{column}"
            for name, row in children.items()
            if row is not None
            for column in self._regions[block.get_submodule(name)].policy.columns
        ]
        with experiment(), tolerating(Exception):
            torch.default_generator.manual_seed(0)
            _assert_separable(
                Harness(self._trace, block, given + columns), block, list(children), given
            )
            return True
        return False  # whatever it computes, it needs other positions


def _assert_separable(
    harness: Harness, block: nn.Module, children: list[str], given: list[str]
) -> None:
    """Runs the block on all the positions, and then on some while its children see all."""
    received: dict[str, Tensor] = {}

    def run(part: slice) -> Tensor:
        def gather(name: str, x: Tensor) -> Tensor:
            assert_same(x, received.setdefault(name, x.clone())[:, part])
            return received[name].clone()

        def prepare(copy: nn.Module) -> None:
            for name in children:
                copy.get_submodule(name).register_forward_pre_hook(
                    lambda child, *call, name=name: changed_input(
                        child, call, lambda x: gather(name, x)
                    ),
                    with_kwargs=True,
                )

        def own_positions(x: Tensor) -> Tensor:
            return x[:, part]

        outputs = {name: changed_output(harness.outputs[name], own_positions) for name in given}
        arguments = changed_input(block, harness.arguments, own_positions)
        return first_tensor(harness.run(outputs, {}, arguments, prepare).output)

    whole = run(slice(None))
    for part in (slice(2), slice(2, None)):
        assert_same(run(part), whole[:, part])


def _hidden_states(block: nn.Module, args: Args, kwargs: Kwargs) -> Tensor:
    return args[0] if args else kwargs[input_name(block, kwargs)]


def _refusal(model: nn.Module, reason: str) -> UnknownLayout:
    return UnknownLayout(f"sequence_parallel does not fit {type(model).__name__}: {reason}")
