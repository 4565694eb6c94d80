"""Finds how to shard a model's blocks where no policy or plan covers them.

Autograd shows which linear layers feed another. Each candidate policy for those layers is then run,
and is accepted only if every rank's shard gives the same values as the unsharded module.
"""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import nn

from opdeck._utils.errors import tolerating
from opdeck._utils.objects.module_copies import structure_key
from opdeck._utils.tensors import tensors_in
from opdeck.parallel.shards.spec import Range, take_shard

from .library import model_library
from .modules import find, holders_of_parameters, is_linear
from .policy import Policy
from .regions import Region, make_region
from .tracing.harness import Harness, Run, assert_same, depends_on, first_tensor
from .tracing.trace import Trace, experiment

_MAX_COLUMNS = 5
_MIN_FRACTION = 0.02  # of its block's weights; a smaller layer would not repay a gather


class Discovery:
    """Searches the blocks. `claimed` holds the planned layers, and grows as more are found."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        trace: Trace,
        ranks: int,
        claimed: set[nn.Module],
    ) -> None:
        self._blocks, self._trace, self._ranks, self._claimed = blocks, trace, ranks, claimed
        holders = holders_of_parameters(model)
        # A layer may be sharded only if no other module holds or reads its parameters.
        self._private = {
            module
            for module in model.modules()
            if is_linear(module) and module not in trace.read
            if all(len(holders[parameter]) == 1 for parameter in module.parameters())
        }

    def regions(self) -> Iterator[Region]:
        calls = self._trace.calls
        inside = dict.fromkeys(module for block in self._blocks for module in block.modules())
        # Inner modules come first. An expert that no token chose takes the result of a similar one.
        modules = [m for m in calls if m in inside] + [m for m in inside if m not in calls]
        verdicts: dict[Hashable, list[Policy]] = {}
        for module in modules:
            names = [name for name, layer in module.named_modules() if self._is_open(layer)]
            if len(names) < 2:
                continue
            key = tuple(map(structure_key, module.modules())), tuple(names)
            if key not in verdicts and module in calls:
                verdicts[key] = self._policies(module, names)
            for policy in verdicts.get(key, ()):
                region = make_region(module, policy)
                self._claimed.update(find(module, name) for name in region.layer_names)
                yield region

    def lone_layers(self) -> Iterator[nn.Module]:
        """The remaining large layers. One that is only called can be sharded by its outputs."""
        for block in self._blocks:
            least = _MIN_FRACTION * sum(parameter.numel() for parameter in block.parameters())
            for layer in filter(self._is_open, block.modules()):
                if layer in self._trace.calls and layer.get_parameter("weight").numel() >= least:
                    self._claimed.add(layer)
                    yield layer

    def _is_open(self, layer: nn.Module) -> bool:
        return layer in self._private and layer not in self._claimed

    def _policies(self, module: nn.Module, names: list[str]) -> list[Policy]:
        once = [name for name in names if len(self._trace.calls.get(find(module, name), ())) == 1]
        unused, found = set(once), []
        with experiment(), tolerating(Exception):  # the module may need more than a trace gives
            torch.default_generator.manual_seed(0)
            harness = Harness(self._trace, module, self._stubbed(module))
            whole = harness.run()
            for row in once:
                sources = _sources_of(harness, whole, row)
                if sources is None or not {row, *sources[0]} <= unused:
                    continue
                for policy in model_library().candidate_policies(module, row, *sources):
                    if self._is_correct(harness, whole, module, policy):
                        found.append(policy)
                        unused -= {row, *policy.columns}
                        break
        return found

    def _stubbed(self, module: nn.Module, prefix: str = "") -> Iterator[str]:
        """The children to replace by stubs: linear layers, and modules that are fully planned."""
        for name, child in module.named_children():
            layers = [m for m in child.modules() if is_linear(m) or m in self._claimed]
            is_done = layers and self._claimed.issuperset(layers)
            if child in self._trace.calls and (is_linear(child) or is_done):
                yield prefix + name
            else:
                yield from self._stubbed(child, f"{prefix}{name}.")

    def _is_correct(self, harness: Harness, whole: Run, module: nn.Module, policy: Policy) -> bool:
        with tolerating(Exception):
            region = make_region(module, policy)
            head_ranges = region.head_ranges(self._ranks)
            if head_ranges is None:
                return False
            # Splitting off a single feature exposes any code that treats features in groups.
            odd = [] if policy.head_size else [(0, 1), (1, region.heads)]
            for head_range in (*head_ranges, *odd):
                _assert_shard_matches(harness, whole, region, head_range, self._ranks)
            return True
        return False  # the policy fails or changes the results


def _sources_of(harness: Harness, whole: Run, row: str) -> tuple[list[str], list[str]] | None:
    """The layers and parameters that feed the row, or None if anything else depends on them."""
    received = whole.inputs[row]
    columns = [name for name, output in harness.outputs.items() if depends_on(received, output)]
    inner = [name for name, value in harness.parameters.items() if depends_on(received, value)]
    leaves = [harness.outputs[n] for n in columns] + [harness.parameters[n] for n in inner]
    elsewhere = [first_tensor(whole.output), [x for n, x in whole.inputs.items() if n != row]]
    if depends_on(received, harness.learned) or depends_on(elsewhere, leaves):
        return None
    return (columns, inner) if 0 < len(columns) <= _MAX_COLUMNS else None


def _assert_shard_matches(
    harness: Harness, whole: Run, region: Region, head_range: Range, ranks: int
) -> None:
    policy = region.policy
    outputs = {
        name: take_shard(harness.outputs[name], -1, region.column_ranges(name, head_range))
        for name in policy.columns
    }
    tables = {
        name: take_shard(harness.parameters[name], -1, (head_range,)) for name in policy.per_head
    }
    part = harness.run(outputs, {**region.local_attributes(head_range, ranks), **tables})
    start, stop = (edge * region.head_size for edge in head_range)
    expected = {**whole.inputs, policy.row: [whole.inputs[policy.row][0][..., start:stop]]}
    assert_same(part.inputs, expected)
    # Skip attention weights: they are per head, and a tensor-parallel model never returns them.
    for ours, theirs in zip(tensors_in(part.output), tensors_in(whole.output), strict=True):
        if not depends_on(theirs, [harness.outputs[name] for name in policy.columns]):
            assert_same(ours, theirs)
