"""A region is a policy applied to one module. It says which heads or features each rank gets."""

from dataclasses import dataclass

from torch import nn

from opdeck.parallel.shards.spec import Range, Ranges, chunks_if_nonempty, divide, divide_features

from .modules import UnknownLayout, features, find, is_linear
from .policy import Policy


@dataclass(frozen=True)
class Region:
    """A policy with its module's sizes. Without a head size, each feature counts as a head."""

    module: nn.Module
    policy: Policy
    head_size: int
    heads: int
    key_heads: int
    parts: dict[str, list[int]]  # the widths of the projections in each column
    is_trusted: bool = True  # it is built in or was discovered, and needs no verification

    @property
    def layer_names(self) -> tuple[str, ...]:
        return (*self.policy.columns, self.policy.row)

    def head_ranges(self, ranks: int, *, for_quantization: bool = True) -> list[Range] | None:
        """Each rank's range of heads, or None if there are too few for every rank to have one.

        Features are divided between quantization groups with `for_quantization`, and otherwise into
        DTensor's chunks.
        """
        group = self.heads // self.key_heads
        if self.key_heads >= ranks:
            if self.policy.head_size:
                keys = divide(self.key_heads, ranks)
            else:
                keys = divide_features(self.key_heads, ranks)
                keys = keys if for_quantization else chunks_if_nonempty(keys)
            return [(start * group, stop * group) for start, stop in keys]
        # There are more ranks than key-value heads, so several ranks hold each of those.
        sharers = [stop - start for start, stop in divide(ranks, self.key_heads)]
        if not self.policy.group_size or sharers[0] > group:
            return None
        return [
            (key * group + start, key * group + stop)
            for key, count in enumerate(sharers)
            for start, stop in divide(group, count)
        ]

    def column_ranges(self, column: str, head_range: Range) -> Ranges:
        ranges, offset = [], 0
        for width in self.parts[column]:
            start, stop = self._within(width, head_range)
            ranges.append((offset + start, offset + stop))
            offset += width
        return tuple(ranges)

    def local_attributes(self, head_range: Range, ranks: int) -> dict[str, int]:
        """The values of the policy's size attributes on the rank that has these heads."""
        parts = {
            name: self._within(find(self.module, name), head_range) for name in self.policy.sizes
        }
        if self.policy.group_size and self.key_heads < ranks:
            parts[self.policy.group_size] = head_range
        return {name: stop - start for name, (start, stop) in parts.items()}

    def _within(self, size: int, head_range: Range) -> Range:
        """The matching range in `size` elements, which run over query or key-value heads."""
        of_keys = size in (self.key_heads, self.key_heads * self.head_size)
        count = self.key_heads if of_keys else self.heads
        start, stop = head_range[0] * count // self.heads, -(-head_range[1] * count // self.heads)
        return start * size // count, stop * size // count


def make_region(module: nn.Module, policy: Policy) -> Region:
    """Reads the module's sizes. It raises `UnknownLayout` if the policy does not fit them."""
    for name in (*policy.columns, policy.row):
        if not is_linear(layer := find(module, name)):
            found = "missing" if layer is None else f"a {type(layer).__name__}"
            raise UnknownLayout(f"{name} is {found}, not a linear layer with a plain weight")
    size = policy.head_size or 1
    head_size = _count(module, size) if isinstance(size, str) else size
    parts = {name: _parts(module, policy, name) for name in policy.columns}
    inputs = features(find(module, policy.row))[0]
    widths = sorted({inputs, *(width for found in parts.values() for width in found)})
    heads, key_heads = inputs // head_size, widths[0] // head_size
    is_grouped = policy.head_size is not None and key_heads > 0 and heads % key_heads == 0
    by_head = widths[1:] if is_grouped else widths  # the narrowest may be of keys and values
    if widths[0] % head_size or any(width % inputs for width in by_head):
        raise UnknownLayout(
            f"projections of widths {widths} do not pair up in units of {head_size}"
        )
    if inputs % head_size:
        raise UnknownLayout(f"the {inputs} inputs of {policy.row} are not heads of {head_size}")
    region = Region(module, policy, head_size, heads, key_heads, parts)
    _check_attributes(region)
    return region


def _check_attributes(region: Region) -> None:
    module, policy, heads = region.module, region.policy, region.heads
    if policy.group_size and _count(module, policy.group_size) * region.key_heads != heads:
        raise UnknownLayout(f"{policy.group_size} is not {heads} heads over {region.key_heads}")
    for name in policy.sizes:
        value = _count(module, name)
        if value % heads and value not in (region.key_heads, region.key_heads * region.head_size):
            raise UnknownLayout(f"{name} is {value}, which does not go with {heads} heads")
    for name in policy.per_head:
        table = find(module, name)
        if table is not None and (type(table) is not nn.Parameter or table.shape[-1:] != (heads,)):
            raise UnknownLayout(f"{name} is not a parameter whose last dimension is {heads} heads")
    for name in policy.shared:
        child = find(module, name)
        if not isinstance(child, nn.Module):
            raise UnknownLayout(f"it has no submodule {name}")
        if any(p.shape != (region.head_size,) and p.numel() != 1 for p in child.parameters()):
            raise UnknownLayout(f"{name} has parameters that span more than one head")


def _parts(module: nn.Module, policy: Policy, column: str) -> list[int]:
    outputs, ratios = features(find(module, column))[1], policy.fused.get(column, (1,))
    if any(outputs * ratio % sum(ratios) for ratio in ratios):
        raise UnknownLayout(f"the {outputs} outputs of {column} do not divide as {tuple(ratios)}")
    return [outputs * ratio // sum(ratios) for ratio in ratios]


def _count(module: nn.Module, name: str) -> int:
    value = find(module, name)
    if not isinstance(value, int) or value < 1:
        raise UnknownLayout(f"{name} must be a positive integer, not {value!r}")
    return value
