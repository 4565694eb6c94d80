import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.ops.linear.layout import TILE


def repack_blocks(
    source: Tensor, rows: Tensor, out: Tensor, block_bytes: int, items: list[int], moves: list[int]
) -> Tensor:
    blocks = source[rows].unflatten(1, (-1, block_bytes))
    octets = F.pad(blocks, (0, -block_bytes % 4)).unflatten(2, (-1, 4)).movedim((2, 3), (1, 0))
    words = sum(octets[at].long().contiguous() << 8 * at for at in range(4))
    steps = zip(moves[::3], moves[1::3], moves[2::3], strict=True)
    parts, flags = [], torch.zeros_like(words[0], dtype=torch.bool)
    for at in range(0, len(items), 4):
        size, count, inverted, flag_mask = items[at : at + 4]
        item = torch.zeros_like(words[0])
        for word, rotation, mask in itertools.islice(steps, count):
            item |= (words[word] << rotation | words[word] >> 32 - rotation) & mask
        item ^= inverted
        if flag_mask:
            flags |= item & flag_mask == flag_mask
        part = torch.stack([item >> 8 * byte & 255 for byte in range(size)], -1).to(torch.uint8)
        tiles = F.pad(part, (0, 0, 0, 0, 0, -len(rows) % TILE)).unflatten(0, (-1, TILE))
        parts.append(tiles.transpose(1, 2).flatten(2))
    out.copy_(torch.cat(parts, -1).flatten(1))
    return flags.sum()
