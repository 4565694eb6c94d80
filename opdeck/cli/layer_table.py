"""The table that `opdeck quantize` prints."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from opdeck._utils.text import format_table


class Stored(NamedTuple):
    type: str
    nbytes: int


def layer_table(
    model: nn.Module,
    stored: Mapping[str, Stored],
    errors: Mapping[str, float],
    *,
    every_layer: bool,
) -> str:
    """A row for each matrix, or for each group of those whose names differ only in numbers.

    `stored` goes by the parameters' names, and `errors` by the layers'.
    """
    # A tied weight is listed under its first name, and may have been quantized under another.
    error_of = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (layer := name.removesuffix(".weight")) in errors:
            error_of[id(weight)] = errors[layer]

    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and name in stored:
            layer = name.removesuffix(".weight")
            group = layer if every_layer else re.sub(r"\b\d+\b", "*", layer)
            groups[group].append((stored[name], error_of.get(id(weight))))

    rows = []
    for group, members in groups.items():
        types = Counter(each.type for each, _ in members)
        megabytes = sum(each.nbytes for each, _ in members) / 1e6
        measured = [error for _, error in members if error is not None]
        rows.append(
            (
                group,
                ", ".join(f"{count} × {name}" for name, count in types.most_common()),
                f"{megabytes:.2f}",
                f"{max(measured):.2%}" if measured else "-",
            )
        )
    return format_table(("layers", "types", "MB", "largest error"), rows)
