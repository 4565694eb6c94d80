"""The plan in plain torch, an item at a time for all the blocks."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck.ops.linear.packings.layout import TILE
from opdeck.ops.linear.routing import checked_rows


def repack_blocks(
    out: Tensor, source: Tensor, rows: Tensor, block_bytes: int, items: list[int], moves: list[int]
) -> Tensor:
    rows, _ = checked_rows(rows, source.shape[0])
    count, tiles = source.shape[1] // block_bytes, out.shape[0]
    blocks = F.pad(source[rows].unflatten(1, (count, block_bytes)), (0, -block_bytes % 4))
    octets = blocks.unflatten(2, (-1, 4)).movedim((3, 2), (0, 1))
    words = torch.zeros(octets.shape[1:], dtype=torch.int64, device=source.device)
    for place, octet in enumerate(octets):
        words |= octet.long() << 8 * place
    steps = zip(moves[::3], moves[1::3], moves[2::3], strict=True)
    parts, flags = [], torch.zeros_like(words[0], dtype=torch.bool)
    for at in range(0, len(items), 4):
        size, move_count, inverted, flag_mask = items[at : at + 4]
        item = torch.zeros_like(words[0])
        for word, rotation, mask in itertools.islice(steps, move_count):
            item = item | (words[word] << rotation | words[word] >> 32 - rotation) & mask
        item = item ^ inverted
        if flag_mask:
            flags = flags | (item & flag_mask == flag_mask)
        part = torch.stack([item >> 8 * byte & 255 for byte in range(size)], -1).to(torch.uint8)
        padded = F.pad(part, (0, 0, 0, 0, 0, tiles * TILE - rows.shape[0]))
        parts.append(padded.unflatten(0, (tiles, TILE)).transpose(1, 2).flatten(2))
    out.copy_(torch.cat(parts, -1).flatten(1))
    return flags.any()
