"""The program that takes a few channels of one group through all the tokens."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store


@triton.jit
def _softplus(x):
    """log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps a tiny step's precision."""
    e = tl.exp(-tl.abs(x))
    z = e / (2 + e)
    series = tl.zeros_like(z)
    for term in tl.static_range(7):
        series = series * (z * z) + 2 / (13 - 2 * term)
    return tl.where(x < 0, 0.0, x) + z * series


@triton.jit(do_not_specialize=["tokens", "groups", "blocks"])
def scan(
    x, x_sequence, x_token, x_channel, dt, dt_sequence, dt_token, dt_head, A,
    B, b_sequence, b_token, b_group, b_column, C, c_sequence, c_token, c_group, c_column, D,
    gate, gate_sequence, gate_token, gate_channel, dt_bias, dt_min, dt_max,
    state, state_sequence, state_channel, state_column, y,
    tokens, channels, head_channels, groups, size, blocks,
    IS_MAMBA_1: tl.constexpr, SOFTPLUS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = program() // blocks // groups
    group = program() // blocks % groups
    row = program() % blocks * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    is_row = row < channels // groups
    is_column = column < size
    is_value = is_row[:, None] & is_column
    channel = group * (channels // groups) + row
    head = channel // head_channels

    if IS_MAMBA_1:
        rates = load(A + head[:, None] * size + column, is_value)
    else:
        rates = load(A + head, is_row)[:, None]
    if D is not None:
        skip = load(D + head, is_row)
    if dt_bias is not None:
        step_bias = load(dt_bias + head, is_row)
    rows = state + sequence * state_sequence + channel * state_channel
    places = rows[:, None] + column * state_column
    values = load(places, is_value)
    xs = x + sequence * x_sequence + channel * x_channel
    dts = dt + sequence * dt_sequence + head * dt_head
    bs = B + sequence * b_sequence + group * b_group + column * b_column
    cs = C + sequence * c_sequence + group * c_group + column * c_column
    for number in range(tokens):
        token = tl.cast(number, tl.int64)
        step = load(dts + token * dt_token, is_row)
        if dt_bias is not None:
            step += step_bias
        if SOFTPLUS:
            step = _softplus(step)
        step = tl.where(step < dt_min, dt_min, tl.where(step > dt_max, dt_max, step))  # keeps NaN
        given = load(xs + token * x_token, is_row)
        added = (step * given)[:, None] * load(bs + token * b_token, is_column)
        values = values * tl.exp(step[:, None] * rates) + added
        result = tl.sum(values * load(cs + token * c_token, is_column), 1)
        if D is not None:
            result += given * skip
        if gate is not None:
            place = sequence * gate_sequence + token * gate_token + channel * gate_channel
            opening = load(gate + place, is_row)
            result *= opening * tl.sigmoid(opening)
        store(y + (sequence * tokens + token) * channels + channel, result, is_row)
    tl.debug_barrier()  # in a small tile, several threads have read each value
    store(places, values, is_value)
