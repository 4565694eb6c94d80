"""Random plans on random bytes."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import with_gaps
from opdeck.ops.linear.packings.layout import TILE


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    yield call(generator, rows=19, blocks=5, block_bytes=18, flag_mask=0)
    yield call(generator, rows=35, blocks=2, block_bytes=70, flag_mask=0x3)
    yield call(generator, rows=16, blocks=3, block_bytes=17, flag_mask=2**32 - 1, has_gaps=True)
    if quick:
        return
    for rows, blocks, block_bytes in ((0, 2, 4), (3, 0, 9), (1, 1, 1), (300, 9, 210), (2, 1, 1024)):
        yield call(generator, rows, blocks, block_bytes, flag_mask=0x7C00)


def call(
    generator: torch.Generator,
    rows: int,
    blocks: int,
    block_bytes: int,
    flag_mask: int,
    has_gaps: bool = False,
) -> Sample:
    def draw(end: int, *shape: int) -> torch.Tensor:
        return torch.randint(end, shape, generator=generator)

    items, moves, words = [], [], -(-block_bytes // 4)
    for size, count in ((2, 2), (1, 1), (4, 3), (1, 0), (4, 1), (2, 1)):
        items += [size, count, int(draw(2 ** (8 * size))), flag_mask if count == 2 else 0]
        for _ in range(count):
            moves += [int(draw(words)), int(draw(32)), int(draw(2 ** (8 * size)))]
    moves[-3:] = words - 1, 16, 0xFFFF  # it reaches beyond a block that is not whole words
    source = draw(256, rows + 2, blocks * block_bytes).to(torch.uint8)
    order = torch.randperm(rows + 2, generator=generator)[:rows]
    if has_gaps:
        source, order = with_gaps(source), with_gaps(order)
    out = draw(256, -(-rows // TILE), blocks * TILE * sum(items[::4])).to(torch.uint8)
    label = f"{rows} rows of {blocks} blocks of {block_bytes} bytes"
    args = (out, source, order, block_bytes, items, moves)
    return Sample("repack_blocks", args, label, exact=True)
