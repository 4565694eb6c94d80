"""How sensitive a matrix is to quantization, judged by its name and shape alone.

Rounding adds the same relative noise to any matrix's output, whatever its size. So by default all
matrices are equally sensitive, and a small one is the cheapest to protect.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opdeck.inject.families.registry import DOWN_PROJECTIONS, UP_PROJECTIONS

_VALUES = {"v_proj", "value", "v"}
_QUERIES_AND_KEYS = {"q_proj", "k_proj", "query", "key", "q", "k"}
_FUSED_QKV = {"qkv_proj", "c_attn", "query_key_value", "in_proj_qkv", "qkv", "Wqkv"}
_FUSED_GATE_UP = {"gate_up_proj", "input_linear"}
_DOWN = {*DOWN_PROJECTIONS, "output_linear", "w2"}
_COLUMN_PARALLEL = {*_VALUES, *_QUERIES_AND_KEYS, *_FUSED_QKV, *_FUSED_GATE_UP, *UP_PROJECTIONS}
_SENSITIVITY = {
    **dict.fromkeys(_FUSED_GATE_UP, 2.0),  # the sum of its parts
    **dict.fromkeys(_FUSED_QKV, 3.5),
    **dict.fromkeys(_VALUES, 1.5),  # no softmax damps their errors
    **dict.fromkeys(("down_proj", "output_linear", "w2"), 2.0),  # gates make a few inputs huge
    "o_proj": 0.5,  # its input is an average of values
}
# No later block dilutes the errors of the last ones, and all later ones build on the first's.
_FIRST_BLOCK, _LAST_BLOCKS = 2.0, (16.0, 2.0)
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Role(NamedTuple):
    sensitivity: float  # to noise, relative to a typical matrix
    keeps_whole_rows: bool  # tensor parallelism shards only its outputs
    is_favoured: bool  # llama.cpp's Q4_K_M gives it more bits


HEAD = Role(64.0, keeps_whole_rows=True, is_favoured=True)
EMBEDDINGS = Role(8.0, keeps_whole_rows=True, is_favoured=False)


class _Place(NamedTuple):
    stack: str  # the name of the list of blocks
    block: int
    within: str  # the rest of its name, with no expert's number


def roles_of(shapes: Mapping[str, Sequence[int]], *, feeds_a_head: bool) -> dict[str, Role]:
    """The role of each matrix. The keys are dotted names, without `.weight`."""
    places = {name: _place_of(name) for name in shapes}
    experts = Counter(places.values())  # which share one layer's work
    blocks: dict[tuple[str, str], list[int]] = {}
    depths: Counter[str] = Counter()
    for stack, block, within in sorted(experts):
        blocks.setdefault((stack, within), []).append(block)
        depths[stack] = block + 1

    roles = {}
    for name, place in places.items():
        (rows, width), kind = shapes[name][-2:], place.within.rpartition(".")[2]
        depth, alike = depths[place.stack], blocks[place.stack, place.within]
        is_attention = "attn" in place.within or "attention" in place.within.lower()
        by_depth = _by_depth(place.block, depth, is_output_mlp=feeds_a_head and not is_attention)
        if kind in _VALUES:
            is_favoured = _is_favoured(alike.index(place.block), len(alike))
        else:
            is_favoured = kind in _DOWN and not is_attention and _is_favoured(place.block, depth)
        roles[name] = Role(
            _SENSITIVITY.get(kind, 1.0) * by_depth / experts[place],
            keeps_whole_rows=kind in _COLUMN_PARALLEL or (kind not in _DOWN and rows >= 2 * width),
            is_favoured=is_favoured,
        )
    return roles


def _place_of(name: str) -> _Place:
    if (index := _INDEX.search(name)) is None:
        return _Place("", 0, name)
    return _Place(name[: index.start()], int(index[0]), _INDEX.sub("", name[index.end() :]))


def _by_depth(block: int, depth: int, *, is_output_mlp: bool) -> float:
    if depth == 1:
        return 1.0
    if is_output_mlp and (from_end := depth - 1 - block) < len(_LAST_BLOCKS):
        return _LAST_BLOCKS[from_end]
    # The blocks in the middle matter least.
    return _FIRST_BLOCK if block == 0 else 1 + abs(block / (depth - 1) - 0.5)


def _is_favoured(place: int, count: int) -> bool:
    """Q4_K_M favours the first and the last eighth, and every third between."""
    start, end = count // 8, 7 * count // 8
    return not start <= place < end or (place - start) % 3 == 2
