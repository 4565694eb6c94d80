"""Finds, by experiment, how the blocks of a transformers model split where nothing says so.

Autograd shows which linear layers lead up to another. Each way of cutting those is then tried, and
counts only if every rank's share gives the very values that the whole module has there.
"""

import contextlib
import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import torch
from torch import nn

from opdeck._utils.interrupts import tolerating
from opdeck._utils.module_copies import structure_key
from opdeck._utils.tensors import tensors_in
from opdeck.parallel.shards.spec import Range, take_shard

from .experiments.harness import Rig, Run, assert_same, depends, first_tensor
from .experiments.trial import Trial, experiment
from .modules import UnknownLayout, features, find, holders_of_parameters, is_linear
from .policy import Policy
from .regions import Region, measure

_MOST_COLUMNS = 5
_LEAST_SHARE = 0.02  # of its block's weights; a smaller layer would not repay a gather
_HEAD_SIZE = re.compile(r"(^|_)(head_(dim|size)|dim_per_head|dim_head|d_head|depth|proj_dim)$")
_HEAD_COUNT = re.compile(r"heads?(_|$)")
_WIDTH = re.compile(r"dim|size|width|features|d_model|n_embd")
_GROUP_SIZE = "num_key_value_groups"


class Discovery:
    """`claimed` are the layers that are split already. It adds those that it finds."""

    def __init__(self, model: nn.Module, trial: Trial, ranks: int, claimed: set[nn.Module]) -> None:
        self._trial, self._ranks, self._claimed = trial, ranks, claimed
        self._verdicts: dict[Any, list[Policy]] = {}
        holders = holders_of_parameters(model)
        self._free = {
            module
            for module in model.modules()
            if is_linear(module) and module not in trial.read
            if all(len(holders[parameter]) == 1 for parameter in module.parameters())
        }
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        self._blocks = [block for blocks in lists for block in blocks if block is not None]

    def regions(self) -> Iterator[Region]:
        inside = {module for block in self._blocks for module in block.modules()}
        # Calls end from the inside out. Experts that no token chose go by their likes.
        uncalled = [
            m for block in self._blocks for m in block.modules() if m not in self._trial.calls
        ]
        for module in (*filter(inside.__contains__, self._trial.calls), *uncalled):
            names = [n for n, layer in module.named_modules() if self._is_open(layer)]
            if len(names) < 2:
                continue
            key = tuple(map(structure_key, module.modules())), tuple(names)
            if key not in self._verdicts and module in self._trial.calls:
                self._verdicts[key] = self._policies(module, names)
            for policy in self._verdicts.get(key, ()):
                self._claimed.update(find(module, n) for n in (*policy.columns, policy.row))
                yield measure(module, policy)

    def lone_layers(self) -> Iterator[nn.Module]:
        """Any that is only called can be split by its outputs, which are then gathered."""
        for block in self._blocks:
            total = sum(parameter.numel() for parameter in block.parameters())
            for layer in filter(self._is_open, block.modules()):
                if layer in self._trial.calls and layer.weight.numel() >= _LEAST_SHARE * total:  # type: ignore[operator]
                    self._claimed.add(layer)
                    yield layer

    def _is_open(self, layer: nn.Module) -> bool:
        return layer in self._free and layer not in self._claimed

    def _policies(self, module: nn.Module, names: list[str]) -> list[Policy]:
        calls = self._trial.calls
        found: list[Policy] = []
        with experiment(), tolerating(Exception):  # it needs more than a trial gives
            torch.default_generator.manual_seed(0)
            rig = Rig(self._trial, module, self._replaced(module))
            whole = rig.run()
            once = [name for name in names if len(calls.get(find(module, name), ())) == 1]
            for row in once:
                taken = {n for policy in found for n in (*policy.columns, policy.row)}
                stretch = _stretch(rig, whole, row)
                if stretch and {row, *stretch[0]} <= set(once) - taken:
                    candidates = _candidates(module, row, *stretch)
                    found += islice(
                        (p for p in candidates if self._holds(rig, whole, module, p)), 1
                    )
        return found

    def _replaced(self, module: nn.Module, prefix: str = "") -> Iterator[str]:
        """The linear layers, and the children whose layers are all split already."""
        for name, child in module.named_children():
            layers = [m for m in child.modules() if is_linear(m) or m in self._claimed]
            is_done = layers and self._claimed.issuperset(layers)
            if child in self._trial.calls and (is_linear(child) or is_done):
                yield prefix + name
            else:
                yield from self._replaced(child, f"{prefix}{name}.")

    def _holds(self, rig: Rig, whole: Run, module: nn.Module, policy: Policy) -> bool:
        with tolerating(Exception):
            region = measure(module, policy)
            shares = region.shares(self._ranks)
            if shares is None:
                return False
            odd = [] if policy.head_size else [(0, 1), (1, region.heads)]  # no grouping survives it
            for share in (*shares, *odd):
                _assert_share(rig, whole, region, share, self._ranks)
            return True
        return False  # whatever it computes, it does not split so


def _stretch(rig: Rig, whole: Run, row: str) -> tuple[list[str], list[str]] | None:
    """The layers and the parameters that make the row's input, if nothing else needs them."""
    received = whole.inputs[row]
    columns = [name for name, output in rig.outputs.items() if depends(received, output)]
    inner = [name for name, value in rig.parameters.items() if depends(received, value)]
    leaves = [rig.outputs[n] for n in columns] + [rig.parameters[n] for n in inner]
    elsewhere = [first_tensor(whole.output), [x for n, x in whole.inputs.items() if n != row]]
    if depends(received, rig.learned) or depends(elsewhere, leaves):
        return None
    return (columns, inner) if 0 < len(columns) <= _MOST_COLUMNS else None


def _candidates(
    module: nn.Module, row: str, columns: list[str], inner: list[str]
) -> Iterator[Policy]:
    inputs = features(find(module, row))[0]
    widths = {name: features(find(module, name))[1] for name in columns}
    counts = _counts(module, [row, *columns])
    head_sizes = {value for name, value in counts.items() if _HEAD_SIZE.search(name.split(".")[-1])}
    head_sizes |= {inputs // n for name, n in counts.items() if name.endswith(("heads", "n_head"))}
    for head_size in (None, *sorted(size for size in head_sizes if size and inputs % size == 0)):
        heads = inputs // (head_size or 1)
        per_head = [n for n in inner if head_size and find(module, n).shape == (heads,)]
        shared = sorted({n.rpartition(".")[0] for n in inner if n not in per_head})
        if "" in shared or (shared and not head_size):
            continue
        for layouts in product(*(_layouts(width, inputs) for width in widths.values())):
            fused = {name: ratios for name, ratios in zip(widths, layouts, strict=True) if ratios}
            plain = Policy(columns=columns, row=row, head_size=head_size, fused=fused)
            with contextlib.suppress(UnknownLayout):
                region = measure(module, plain)
                group = next((name for name in counts if name.endswith(_GROUP_SIZE)), None)
                for sizes in _size_choices(counts, region):
                    more = {"per_head": per_head, "shared": shared, "sizes": sizes}
                    yield Policy(**{**vars(plain), **more, "group_size": head_size and group})


def _layouts(width: int, inputs: int) -> list[tuple[int, ...]]:
    """What a column may be: one projection, several alike, or queries with keys and values."""
    layouts: list[tuple[int, ...]] = [()]
    if width % inputs == 0 and 1 < width // inputs <= 4:
        layouts.append((1,) * (width // inputs))
    elif width % 2 == 0 and width < 2 * inputs:
        layouts.append((1, 1))
    if inputs < width < 3 * inputs and (width - inputs) % 2 == 0:
        layouts.append((inputs, (width - inputs) // 2, (width - inputs) // 2))
    return layouts


def _counts(module: nn.Module, layers: list[str]) -> dict[str, int]:
    """The whole numbers on the modules that lead to those layers."""
    owners = {".".join(name.split(".")[:n]) for name in layers for n in range(name.count(".") + 1)}
    return {
        f"{owner}.{name}".lstrip("."): value
        for owner in sorted(owners)
        for name, value in vars(find(module, owner)).items()
        if type(value) is int and value > 0
    }


def _size_choices(counts: dict[str, int], region: Region) -> list[tuple[str, ...]]:
    """A width may be the model's as well as the heads', so it is tried both ways."""
    if not region.policy.head_size:
        return [()]
    numbers = (region.heads, region.key_heads)
    heads, widths = [], []
    for path, value in counts.items():
        name = path.split(".")[-1]
        if name == "all_head_size" or not _HEAD_SIZE.search(name):
            if value in numbers and _HEAD_COUNT.search(name) and "per" not in name:
                heads.append(path)
            elif value in [n * region.head_size for n in numbers] and _WIDTH.search(name):
                widths.append(path)
    return list(dict.fromkeys([(*heads, *widths), tuple(heads)]))


def _assert_share(rig: Rig, whole: Run, region: Region, share: Range, ranks: int) -> None:
    policy = region.policy
    outputs = {
        n: take_shard(rig.outputs[n], -1, region.column_ranges(n, share)) for n in policy.columns
    }
    tables = {name: take_shard(rig.parameters[name], -1, (share,)) for name in policy.per_head}
    part = rig.run(outputs, {**region.local_attributes(share, ranks), **tables})
    start, stop = (edge * region.head_size for edge in share)
    expected = {**whole.inputs, policy.row: [whole.inputs[policy.row][0][..., start:stop]]}
    assert_same(part.inputs, expected)
    # Attention's weights are by head, and a split model refuses to give them.
    pairs = zip(tensors_in(part.output), tensors_in(whole.output), strict=True)
    for ours, theirs in pairs:
        if not depends(theirs, [rig.outputs[name] for name in policy.columns]):
            assert_same(ours, theirs)
