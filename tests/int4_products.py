"""torch's packed int4 product, which only GPUs have, written out from each vendor's source."""

import torch


def apple(x, words, group_size, numbers):
    """The codes are in the order of their columns, from the low bits up."""
    if words.dim() != 4:
        raise RuntimeError("expect B to be a 4d tensor")
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    codes = (words.view(8 * len(words), -1, 1) >> shifts & 15).flatten(1)
    return _product(x, codes, group_size, numbers)


def nvidia(x, words, group_size, numbers):
    """A word is a lane's part of two m16n8k16 operands. It has four pairs of columns."""
    if x.dtype is not torch.bfloat16 or words.shape[1:] != (x.shape[1] // 32, 32, 1):
        raise RuntimeError("expected A to be bfloat16, and B to be tiled")
    codes = torch.empty(8 * len(words), x.shape[1], dtype=torch.int32)
    for lane in range(32):
        word = words[:, :, lane, 0]
        for pair in range(4):
            column = 2 * (lane % 4 + 4 * pair)
            codes[lane // 4 :: 8, column::32] = word >> 4 * pair & 15
            codes[lane // 4 :: 8, column + 1 :: 32] = word >> 16 + 4 * pair & 15
    return _product(x, codes, group_size, numbers)


def _product(x, codes, group_size, numbers):
    """The GPUs' kernels read raw memory, and check little of this."""
    assert x.dim() == 2 and x.is_contiguous() and numbers.is_contiguous()
    assert group_size in (32, 64, 128, 256) and numbers.dtype is x.dtype
    assert numbers.shape == (x.shape[1] // group_size, len(codes), 2) and len(codes) % 32 == 0
    scale, zero = numbers.float().repeat_interleave(group_size, 0).permute(2, 1, 0)
    return (x.float() @ ((codes - 8) * scale + zero).T).to(x.dtype)
