"""The inputs on which every kernel of paged attention is checked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal, scaled_rows, strided
from opdeck.ops.attention.narrow import STORED_TYPES, pack_heads


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    columns: int
    page_size: int
    size: int
    value_size: int


_RAGGED = Sizes(3, 3, 3, 19, 19, 5, 71, 67)
_TOKEN = Sizes(3, 4, 2, 1, 3, 64, 64, 64)
_CHUNK = Sizes(1, 4, 2, 21, 7, 16, 24, 40)
_SPLIT = Sizes(1, 2, 1, 1, 70, 16, 16, 8)  # a kernel splits so many tokens, and joins the parts
_ODD = (
    Sizes(2, 6, 2, 3, 67, 1, 33, 1),
    Sizes(1, 2, 1, 131, 2, 130, 8, 8),
    Sizes(0, 2, 1, 3, 2, 4, 8, 8),
    Sizes(2, 2, 1, 0, 2, 4, 8, 8),
    Sizes(2, 2, 1, 3, 0, 4, 8, 8),
)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dtype in FLOAT_TYPES:
        # Flash attention, like torch's own, rounds the softmax's weights to a 16-bit dtype.
        allowed = torch.finfo(dtype).eps if dtype in HALF_TYPES else 0.0
        for sample in _attending(generator, dtype, quick):
            yield replace(sample, outside_rtol=allowed)
    for stored in (*FLOAT_TYPES, torch.uint8):
        cases = [_RAGGED._replace(columns=1, page_size=19) if stored is torch.float32 else _TOKEN]
        for case in cases if quick else [*cases, _CHUNK, *_ODD]:
            sample = write_sample(generator, case, stored)
            yield strided(sample) if stored is torch.float16 else sample


def _attending(generator: torch.Generator, dtype: torch.dtype, quick: bool) -> Iterator[Sample]:
    def sample(
        case: Sizes,
        stored: torch.dtype = dtype,
        scale: float = 0.2,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Sample:
        shape = (case.batch, case.length, case.heads, case.size)
        query = normal(generator, *shape, dtype=dtype).transpose(1, 2)
        args = (query, *cache_for(generator, case, stored), scale, softcap, sinks)
        label = f"{list(query.shape)} {dtype} on pages of {case.page_size} {stored}"
        return Sample("paged_attention", args, label)

    def sinks_for(case: Sizes) -> Tensor:
        sinks = 2 + normal(generator, case.batch, case.heads, case.length, dtype=dtype)
        sinks[0, 0] = 100  # it overflows exp unless it counts towards the greatest score
        return sinks

    if dtype is torch.float32:
        yield sample(_RAGGED, scale=0.3, softcap=4.0, sinks=sinks_for(_RAGGED))
        yield sample(_TOKEN, torch.bfloat16)
        yield sample(_CHUNK, torch.float16, softcap=3.0)
    elif dtype is torch.bfloat16:
        yield sample(_TOKEN, scale=4.0)  # so do these scores, unless their greatest is taken off
        yield sample(_CHUNK, softcap=5.0, sinks=sinks_for(_CHUNK))
    else:
        yield strided(sample(_CHUNK._replace(batch=3), sinks=sinks_for(_CHUNK)[0, :, 0].float()))
    yield sample(_TOKEN._replace(value_size=96), torch.uint8, scale=0.1)
    if quick:
        return
    yield sample(_SPLIT, sinks=sinks_for(_SPLIT))
    yield sample(_TOKEN, scale=0.125)
    for stored in STORED_TYPES:
        yield sample(_CHUNK, stored)
    for case in _ODD if dtype is torch.float32 else _ODD[:2]:
        yield sample(case, sinks=sinks_for(case) if case.length > 64 else None)


def _limits(case: Sizes) -> tuple[Tensor, Tensor]:
    """The last sequence fills its row. Those before it are shorter, and have a window."""
    count, behind = case.columns * case.page_size, torch.arange(case.batch).flip(0)[:, None]
    ends = count - behind * (count // 3) - torch.arange(case.length).flip(0)
    late = (case.batch - 1 + torch.arange(case.length)) % 3
    starts = torch.where(behind > 0, ends - count // 4, late)  # some are negative
    if case.batch > 1 and case.length > 2:
        starts[-2, 1], ends[-2, 1] = 1, min(3, count)  # a gap lies between this and the others
        starts[-2, 2], ends[-2, 2] = 2**40, 2**20
    elif case.batch > 2:
        ends[0] = 0  # a row of padding
    return starts, ends


def cache_for(generator: torch.Generator, case: Sizes, stored: torch.dtype) -> tuple[Tensor, ...]:
    """Keys, values, table, starts and ends. Whatever no query attends to is NaN or invalid."""
    starts, ends = _limits(case)
    tokens = torch.arange(case.columns * case.page_size)
    is_seen = ((tokens >= starts[..., None]) & (tokens < ends[..., None])).any(1)
    is_seen = is_seen.view(case.batch, case.columns, case.page_size)
    count = _page_count(case)
    table = 2 + torch.randperm(count - 2, generator=generator).view(case.batch, case.columns)
    if case.batch > 1 and case.columns > 2:  # the last page is seen to its end, and one is shared
        table[table == count - 1] = table[-1, -1].clone()
        table[-1, -1], table[-2, 1] = count - 1, table[-1, 1].clone()
    readers = torch.zeros(count, case.page_size).index_add(
        0, table.flatten(), is_seen.flatten(0, 1).float()
    )
    keys, values = _pages(generator, case, count, case.page_size)
    is_spare = readers[:, None, :, None] == 0
    pages = (_stored(part.masked_fill(is_spare, torch.nan), stored) for part in (keys, values))
    invalid = torch.tensor([-1, 2**40]).repeat(case.columns)[: case.columns]
    return *pages, torch.where(is_seen.any(2), table, invalid), starts, ends


def write_sample(generator: torch.Generator, case: Sizes, stored: torch.dtype) -> Sample:
    count = _page_count(case) + case.batch * case.length // case.page_size
    pages = (_stored(part, stored) for part in _pages(generator, case, count, case.page_size))
    # As a projection leaves them.
    new = [
        _stored(part, stored).transpose(1, 2).contiguous().transpose(1, 2)
        for part in _pages(generator, case, case.batch, case.length)
    ]
    slots = torch.randperm(count * case.page_size - 1, generator=generator)
    slots = slots[: case.batch * case.length].view(case.batch, case.length)
    slots[:1, :1] = count * case.page_size - 1
    label = f"{list(new[0].shape)} into pages of {case.page_size} {stored}"
    return Sample("write_pages_", (*pages, *new, slots), label, exact=True)


def _page_count(case: Sizes) -> int:
    return case.batch * case.columns + 2


def _pages(
    generator: torch.Generator, case: Sizes, count: int, tokens: int
) -> tuple[Tensor, Tensor]:
    """Keys, and values whose heads are ordinary, tiny and large."""
    keys = normal(generator, count, case.kv_heads, tokens, case.size, dtype=torch.float32)
    width = count * tokens * case.value_size
    values = scaled_rows(generator, case.kv_heads, width, dtype=torch.float32)
    values = values.view(case.kv_heads, count, tokens, case.value_size)
    return keys, values.transpose(0, 1).contiguous()


def _stored(heads: Tensor, dtype: torch.dtype) -> Tensor:
    return pack_heads(heads) if dtype is torch.uint8 else heads.to(dtype)
