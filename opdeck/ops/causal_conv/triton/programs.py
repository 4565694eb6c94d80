"""The program that convolves a tile of tokens and channels."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store


@triton.jit
def _inputs_at(position, mask, x, x_step, state, state_step, kept):
    """A negative position counts back from the end of the state."""
    given = load(x + position * x_step, mask & (position >= 0))
    earlier = load(state + (position + kept) * state_step, mask & (position < 0))
    return tl.where(position >= 0, given, earlier)


@triton.jit(do_not_specialize=["tokens", "kept", "tiles", "blocks"])
def convolve(
    x, x_sequence, x_step, x_channel, weight, bias,
    state, state_sequence, state_channel, state_step, y, tokens, channels, kept, tiles, blocks,
    TAPS: tl.constexpr, SILU: tl.constexpr,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    tile = program() // blocks % tiles
    sequence = program() // blocks // tiles
    channel = program() % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    token = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    is_channel = channel < channels
    mask = is_channel & (token < tokens)
    xs = x + sequence * x_sequence + channel * x_channel
    past = state + sequence * state_sequence + channel * state_channel

    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    if bias is not None:
        total += load(bias + channel, is_channel)
    for tap in tl.static_range(TAPS):
        inputs = _inputs_at(token - (TAPS - 1 - tap), mask, xs, x_step, past, state_step, kept)
        total += inputs * load(weight + channel * TAPS + tap, is_channel)
    if SILU:
        total *= tl.sigmoid(total)
    store(y + (sequence * tokens + token) * channels + channel, total, mask)

    if tile == 0:  # no other tile reads the state
        for start in range(0, kept, KEPT):
            place = start + tl.arange(0, KEPT)[:, None].to(tl.int64)
            is_kept = is_channel & (place < kept)
            moved = _inputs_at(place + tokens - kept, is_kept, xs, x_step, past, state_step, kept)
            tl.debug_barrier()  # another thread may still have to read what this one overwrites
            store(past + place * state_step, moved, is_kept)
