"""Guesses policies from the names that transformers' modules give their sizes.

The planner tries each guess, so a wrong one only costs time.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from torch import nn

from opdeck.parallel import Policy
from opdeck.parallel.planning.modules import UnknownLayout, features, find, join_path
from opdeck.parallel.planning.regions import Region, make_region

GROUP_SIZE = "num_key_value_groups"
_HEAD_SIZE = re.compile(r"(^|_)(head_(dim|size)|dim_per_head|dim_head|d_head|depth|proj_dim)$")
_HEAD_COUNT = re.compile(r"heads?(_|$)")
_WIDTH = re.compile(r"dim|size|width|features|d_model|n_embd")


def candidate_policies(
    module: nn.Module, row: str, columns: Sequence[str], parameters: Sequence[str]
) -> Iterator[Policy]:
    inputs = features(find(module, row))[0]
    layouts = [_layouts(features(find(module, name))[1], inputs) for name in columns]
    counts = _counts(module, [row, *columns])
    group_size = next((name for name in counts if name.endswith(GROUP_SIZE)), None)
    for head_size in (None, *_head_sizes(counts, inputs)):
        heads = inputs // (head_size or 1)
        per_head = [n for n in parameters if head_size and find(module, n).shape == (heads,)]
        shared = sorted({n.rpartition(".")[0] for n in parameters if n not in per_head})
        if "" in shared or (shared and not head_size):
            continue
        for chosen in product(*layouts):
            fused = {name: ratios for name, ratios in zip(columns, chosen, strict=True) if ratios}
            plain = Policy(columns=columns, row=row, head_size=head_size, fused=fused)
            try:
                region = make_region(module, plain)
            except UnknownLayout:
                continue
            if head_size is None:
                yield plain
                continue
            for sizes in _size_choices(counts, region):
                yield replace(
                    plain, sizes=sizes, group_size=group_size, per_head=per_head, shared=shared
                )


def _layouts(width: int, inputs: int) -> list[tuple[int, ...]]:
    """The fused layouts of a column: none, equal parts, or queries with keys and values."""
    layouts: list[tuple[int, ...]] = [()]
    if width % inputs == 0 and 1 < width // inputs <= 4:
        layouts.append((1,) * (width // inputs))
    elif width % 2 == 0 and width < 2 * inputs:
        layouts.append((1, 1))
    if inputs < width < 3 * inputs and (width - inputs) % 2 == 0:
        layouts.append((inputs, (width - inputs) // 2, (width - inputs) // 2))
    return layouts


def _counts(module: nn.Module, layers: list[str]) -> dict[str, int]:
    """The positive integer attributes of those layers' ancestors, by path."""
    owners = {".".join(name.split(".")[:n]) for name in layers for n in range(name.count(".") + 1)}
    return {
        join_path(owner, name): value
        for owner in sorted(owners)
        for name, value in vars(find(module, owner)).items()
        if type(value) is int and value > 0
    }


def _head_sizes(counts: dict[str, int], inputs: int) -> list[int]:
    sizes = {value for path, value in counts.items() if _HEAD_SIZE.search(path.split(".")[-1])}
    sizes |= {inputs // n for path, n in counts.items() if path.endswith(("heads", "n_head"))}
    return sorted(size for size in sizes if size and inputs % size == 0)


def _size_choices(counts: dict[str, int], region: Region) -> list[tuple[str, ...]]:
    """Choices of `Policy.sizes`. A width might be the hidden size, so try with and without."""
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
