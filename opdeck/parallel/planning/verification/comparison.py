"""Compares each rank's simulated pass with the unsharded pass: the values, then the gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from opdeck._utils.errors import VerificationError, is_interruption
from opdeck._utils.tensors import tensors_in
from opdeck.parallel.planning.modules import UnknownLayout, join_path
from opdeck.parallel.planning.regions import Region
from opdeck.parallel.planning.tracing.trace import Arguments

from .simulation import Pass, Simulation


class WrongPolicy(UnknownLayout, VerificationError):
    """The ranks would not compute what the whole module does."""


class Comparison:
    """Compares with `whole`, the unsharded pass of the module that is at `path` in the model."""

    def __init__(self, simulation: Simulation, whole: Pass, path: str) -> None:
        self._simulation, self._whole, self._path = simulation, whole, path
        regions = simulation.regions
        self.rows = {join_path(at, region.policy.row): n for n, (at, region) in enumerate(regions)}
        self._by_head: set[int] = set()  # indices of per-head outputs, such as attention weights

    def check_values(
        self, arguments: Arguments, like: Tensor, ranks: int, *, for_quantization: bool
    ) -> None:
        regions = [region for _, region in self._simulation.regions]
        each = [
            region.head_ranges(ranks, for_quantization=for_quantization) or [] for region in regions
        ]
        for rank, head_ranges in enumerate(zip(*each, strict=True)):
            try:
                part = self._simulation.run(arguments, like, head_ranges, ranks)
            except Exception as error:
                if is_interruption(error):
                    raise
                raise self.wrong("", f"it fails on rank {rank}'s shard: {error}") from error
            for name in {**self._whole.inputs, **part.inputs}:
                expected = self._whole.inputs.get(name, [])
                if (number := self.rows.get(name)) is not None:
                    start, stop = (edge * regions[number].head_size for edge in head_ranges[number])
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
        """The parameters whose gradients need an all-reduce, and each faulty row's error."""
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
                faults[row] = f"{name} is also used outside the path to {row}"
            for name in sorted(_sources(whole, whole.inputs.get(row, [])) - declared):
                if name in outside or name not in parameters:
                    faults[row] = f"{name} reaches {row} without passing a column"
                else:
                    found.add(name)
        return sorted(found), {
            row: str(self.wrong(row, f"{reason}, so gradients would be wrong"))
            for row, reason in faults.items()
        }

    def wrong(self, name: str, reason: str) -> WrongPolicy:
        """An error that blames the user's region which holds the layer `name`, or the first."""
        suspects = [pair for pair in self._simulation.regions if not pair[1].is_trusted]
        holders = [pair for pair in suspects if name.startswith(f"{pair[0]}.")]
        path = (holders[-1] if holders else suspects[0])[0]
        where = join_path(self._path, path).rstrip(".") or "the model"
        kinds = dict.fromkeys(type(r.module).__name__ for _, r in holders[-1:] or suspects)
        return WrongPolicy(f"the policy for {' or '.join(kinds)} is wrong, as at {where}: {reason}")


def _declared(path: str, region: Region) -> Iterator[str]:
    """The leaves whose gradients the policy already handles."""
    policy = region.policy
    yield from (join_path(path, name) for name in (*policy.columns, *policy.per_head))
    for name in policy.shared:
        shared = region.module.get_submodule(name)
        yield from (key for key, _ in shared.named_parameters(join_path(path, name)))


def _sources(found: Pass, results: list[Tensor]) -> set[str]:
    """The leaves that the results' gradients would reach."""
    nodes: list[Node] = [tensor.grad_fn for tensor in results if tensor.grad_fn is not None]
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
