"""Refuses the schemas that would crash or stall llguidance before its own limits take hold."""

import math
import re
from collections.abc import Callable, Iterator
from operator import mul

from .messages import Json

_MAX_ENTRIES = {"properties": 1000, "required": 1000, "patternProperties": 16, "oneOf": 500}
_MAX_REFERENCE_DEPTH = 500  # levels of nesting, if each reference led on to the next
_MAX_PATTERN_LENGTH = 20_000  # characters in all; one of a pattern that ignores case counts as 40
_MAX_BRANCHES = 10_000  # of the patterns that one string may have to match together
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_HOLDERS = {"pattern", "properties", "additionalProperties", "items", "prefixItems"}


def check_cost(schema: Json) -> None:
    _check_size(schema)
    _check_patterns(schema)


def _check_size(schema: Json) -> None:
    """llguidance recurses over references and properties: too many would overflow its stack."""
    entries: dict[str, set[str]] = {keyword: set() for keyword in _MAX_ENTRIES}
    depths: dict[tuple[int, str], int] = {}  # of each reference, by the part that it is relative to

    def visit(value: object, depth: int, base: int) -> None:
        if isinstance(value, dict):
            if isinstance(value.get("$id", value.get("id")), str):
                base = id(value)
            if isinstance(target := value.get("$ref"), str):
                depths[base, target] = max(depth, depths.get((base, target), 0))
            for keyword in entries.keys() & value.keys():
                if isinstance(value[keyword], dict | list):
                    entries[keyword].update(map(str, value[keyword]))
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                visit(item, depth + 1, base)

    visit(schema, 0, 0)
    if sum(depths.values()) > _MAX_REFERENCE_DEPTH:
        raise ValueError(f"the schema refers to too many definitions: {len(depths)}")
    for keyword, most in _MAX_ENTRIES.items():
        if len(entries[keyword]) > most:
            raise ValueError(f"the schema has more than {most} different entries in {keyword}")


def _check_patterns(schema: Json) -> None:
    """llguidance's limits bound neither the folding of case nor the intersection of patterns."""
    everywhere = _patterns_in(schema)
    weights = (40 if re.search(r"\(\?[a-zA-Z]*i", each) else 1 for each in everywhere)
    if sum(map(mul, weights, map(len, everywhere))) > _MAX_PATTERN_LENGTH:
        raise ValueError("the schema's patterns are too long")

    joined: set[str] = set()
    for part in _objects_in(schema, until=_is_intersection):
        if _is_intersection(part):
            refers = any("$ref" in each for each in _objects_in(part))
            joined.update(everywhere if refers else _patterns_in(part))
            if refers:
                break
    branches = (2 + sum(map(pattern.count, "|*+?{")) for pattern in joined)
    if len(joined) > 1 and math.prod(branches) > _MAX_BRANCHES:
        raise ValueError("the schema combines too many patterns, as allOf does: write them as one")


def _is_intersection(part: Json) -> bool:
    if isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1:
        return True
    count = len(part.keys() & _APPLICATORS) + bool(part.keys() & _HOLDERS)
    return count > 1 or "patternProperties" in part


def _patterns_in(schema: Json) -> list[str]:
    patterns = []
    for part in _objects_in(schema):
        if isinstance(part.get("pattern"), str):
            patterns.append(part["pattern"])
        if isinstance(part.get("patternProperties"), dict):
            patterns += part["patternProperties"]
    return patterns


def _objects_in(value: object, until: Callable[[Json], bool] | None = None) -> Iterator[Json]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, dict):
            yield item
            if until is None or not until(item):
                pending += item.values()
