"""Each reference on its op's samples, against a formula that shares no code with it.

The formulas are torch's or transformers' own functions, or loops over single values.
"""

import io
import math
import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.optimizer_formulas import FORMULAS, adagrad, adam
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from opdeck.op_builder import all_ops
from opdeck.op_builder.selection.harness import check_sample, samples_of
from opdeck.op_builder.selection.technologies import reference_kernel

f32 = np.float32


def gated_silu(x):
    gate, value = x.double().unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return gate * gate.sigmoid() * value


def decode_attention(query, key, value, mask, scale):
    wide = (t.double() for t in (query, key, value))
    y = F.scaled_dot_product_attention(*wide, mask, scale=scale, enable_gqa=True)
    return y.transpose(1, 2).flatten(2)


def attention(query, key, value, mask, bias, scale, causal, window, softcap, sinks=None):
    (batch, heads, length, _), tokens = query.shape, key.shape[2]
    y = torch.zeros(batch, length, heads, value.shape[3], dtype=torch.float64)
    shape = (batch, heads, length, tokens)
    mask = torch.ones(shape, dtype=torch.bool) if mask is None else mask.expand(shape)
    bias = torch.zeros(shape) if bias is None else bias.expand(shape)
    for b, h, t in np.ndindex(batch, heads, length):
        own, group = tokens - length + t, h * key.shape[1] // heads
        first, end = max(0, own - window + 1) if window else 0, own + 1 if causal else tokens
        counts = (mask[b, h, t] & (bias[b, h, t] > torch.finfo(bias.dtype).min)).tolist()
        seen = [k for k in range(first, end) if counts[k]]
        scores = key[b, group, seen].double() @ query[b, h, t].double() * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        weights = (scores := scores + bias[b, h, t, seen]).softmax(0)
        if sinks is not None:
            weights *= torch.sigmoid(
                scores.logsumexp(0) - sinks[(b, h, t) if sinks.dim() == 3 else h]
            )
        y[b, t, h] = weights @ value[b, group, seen].double()
    return y.flatten(2)


attention_with_sinks = attention


def adjusted_decode_attention(query, key, value, mask, scale, softcap, sinks):
    limits = (None, mask) if mask is not None and mask.is_floating_point() else (mask, None)
    return attention(query, key, value, *limits, scale, False, 0, softcap, sinks)


def stored_values(heads):
    if heads.dtype is not torch.uint8:
        return heads
    size = next(n for n in range(999) if n + 4 * math.ceil(n / 32) == heads.shape[-1])
    grids = torch.zeros(*heads.shape[:-1], (heads.shape[-1] - size) // 2, dtype=torch.bfloat16)
    grids.view(torch.uint8).copy_(heads[..., size:])
    group = torch.arange(size) // 32
    return heads[..., :size] * grids[..., 2 * group].float() + grids[..., 2 * group + 1].float()


def narrow_attention(query, key, value, *options):
    return attention(query, stored_values(key), stored_values(value), *options)


def narrow_decode_attention(query, key, value, *options):
    return adjusted_decode_attention(query, stored_values(key), stored_values(value), *options)


def paged_attention(query, keys, values, table, starts, ends, scale, softcap, sinks):
    keys, values = stored_values(keys), stored_values(values)
    (batch, heads, length, _), size = query.shape, keys.shape[2]
    y = torch.zeros(batch, length, heads * values.shape[3], dtype=torch.float64)
    for b, t in np.ndindex(batch, length):
        if seen := range(max(int(starts[b, t]), 0), int(ends[b, t])):
            pages, places = table[b, [k // size for k in seen]], [k % size for k in seen]
            cache = (part[pages, :, places].transpose(0, 1)[None] for part in (keys, values))
            own = sinks if sinks is None or sinks.dim() == 1 else sinks[b, :, t]
            options = (None, None, scale, False, 0, softcap, own)
            y[b, t] = attention(query[b, None, :, t, None], *cache, *options)
    return y


def write_pages_(keys, values, new_keys, new_values, slots):
    for b, t in np.ndindex(*slots.shape):
        page, place = divmod(int(slots[b, t]), keys.shape[2])
        keys[page, :, place], values[page, :, place] = new_keys[b, :, t], new_values[b, :, t]


def pack_heads(x):
    def rounded_up(value):
        """To eight significant bits."""
        unit = 2.0 ** (math.frexp(value)[1] - 8)
        return f32(math.ceil(float(value) / unit) * unit)

    rows = []
    for head in x.float().reshape(math.prod(x.shape[:-1]), x.shape[-1]).numpy():
        codes, grids = [], b""
        for group in (head[first : first + 32] for first in range(0, len(head), 32)):
            span = np.inf
            if np.isfinite(group).all():
                with np.errstate(over="ignore"):
                    depth = rounded_up(abs(min(group.min(), 0)))
                    span = max(group.max(), f32(0)) + depth
            if np.isfinite(span):
                step = rounded_up(max(span * f32(1 / 255), 2.0**-100))
                codes += np.rint((group + depth) / step).astype(int).tolist()
            else:
                step, depth = math.nan, 0.0
                codes += [0] * len(group)
            grids += struct.pack("<f", step)[2:] + struct.pack("<f", -depth)[2:]
        rows.append([*codes, *grids])
    width = x.shape[-1] + 4 * math.ceil(x.shape[-1] / 32)
    return torch.tensor(rows, dtype=torch.uint8).view(*x.shape[:-1], width)


def gelu(x):
    return x.double() * torch.special.ndtr(x.double())


def elementwise_(out, x, y, function):
    formulas = (
        *(None, np.add, np.subtract, np.multiply, np.maximum, np.minimum),
        *(np.less, np.less_equal, np.equal, np.not_equal),
        *(np.divide, lambda x, _: 1 / np.sqrt(x), lambda x, _: np.floor(x)),
        *(np.bitwise_and, np.bitwise_or, np.floor_divide, np.mod),
    )
    arrays = (t.float().numpy() if t.is_floating_point() else t.long().numpy() for t in (x, y))
    out[...] = torch.tensor(formulas[function](*arrays)) if function else x


def choose_(out, condition, x, y):
    out[...] = y
    out[condition] = x[condition]


def place_(out, dim, index, x):
    out.select(dim, int(index))[...] = x.squeeze(dim)


def repack_blocks(out, source, rows, block_bytes, items, moves):
    """A block at a time, as one Python integer."""
    is_flagged, stored = False, bytearray()
    for tile, start in np.ndindex(len(out), source.shape[1] // block_bytes):
        own = source[rows[16 * tile :][:16], start * block_bytes :][:, :block_bytes].tolist()
        blocks, left = [int.from_bytes(block, "little") for block in own], moves
        for size, count, inverted, flag_mask in np.reshape(items, (-1, 4)).tolist():
            steps, left = np.reshape(left[: 3 * count], (-1, 3)).tolist(), left[3 * count :]
            for block in blocks:
                item = 0
                for word, rotation, mask in steps:
                    item |= (block >> 32 * word) % 2**32 * (2**32 + 1) >> 32 - rotation & mask
                item ^= inverted
                is_flagged |= 0 < flag_mask == item & flag_mask
                stored += item.to_bytes(size, "little")
            stored += bytes(size * (16 - len(blocks)))
    out[...] = torch.tensor(stored, dtype=torch.uint8).view(out.shape)
    return torch.tensor(is_flagged)


def rotate(x, cos, sin):
    heads = x.double()[None]
    return apply_rotary_pos_emb(heads, heads, cos.double(), sin.double(), 0)[0][0]


def rotate_pairs(x, cos, sin, width, reads_neighbours, writes_neighbours):
    y, half = x.clone(), width // 2
    for pair in range(half):
        places = (pair, pair + half), (2 * pair, 2 * pair + 1)
        (a, b), (i, j) = places[reads_neighbours], places[writes_neighbours]
        m, n = (pair, pair) if cos.shape[3] == half else (i, j)
        y[..., i] = x[..., a] * cos[..., m] - x[..., b] * sin[..., m]
        y[..., j] = x[..., b] * cos[..., n] + x[..., a] * sin[..., n]
    return y


def split_rotary(qkv, cos, sin, heads, kv_heads):
    parts = qkv.double().split([n * cos.shape[2] for n in (heads, kv_heads, kv_heads)], 2)
    q, k, v = (part.unflatten(2, (-1, cos.shape[2])).transpose(1, 2) for part in parts)
    return *apply_rotary_pos_emb(q, k, cos.double(), sin.double()), v


def thin_linear(x, weight):
    return (x.double()[..., None, :] * weight.double()).sum(-1)


def add_low_rank(ys, x, downs, ups, scales):
    """As peft's layer has it, where each call gives the dtype of the adapter."""
    sums = []
    for y, down, up, scale in zip(ys, downs, ups, scales, strict=True):
        hidden = thin_linear(x, down).to(x.dtype)
        sums.append((y + thin_linear(hidden, up).to(x.dtype) * scale).to(y.dtype))
    return torch.cat(sums, -1)


def causal_conv_(x, weight, bias, silu, state):
    inputs, tokens = torch.cat([state, x.mT], 2), x.shape[1]
    state[...] = inputs[..., tokens:]
    if not x.numel():
        return x
    y = F.conv1d(*doubled(inputs, weight[:, None], bias), groups=len(weight))[..., -tokens:].mT
    return F.silu(y) if silu else y


def selective_scan_(x, dt, A, B, C, D, gate, dt_bias, softplus, least, most, state):
    """As sums over the earlier tokens, and not as a recurrence."""
    x, dt, A, B, C, D, gate, dt_bias = doubled(x, dt, A, B, C, D, gate, dt_bias)

    def by_channel(tensor, dim):
        return tensor.repeat_interleave(x.shape[2] // tensor.shape[dim], dim)

    dt = dt if dt_bias is None else dt + dt_bias
    dt = by_channel((dt.exp().log1p() if softplus else dt).clamp(least, most), 2)[..., None]
    logs = dt * by_channel(A if A.dim() == 2 else A[:, None], 0)
    added, y = dt * x[..., None] * by_channel(B, 2), torch.zeros_like(x)
    current = first = state.double()
    for end in range(1, x.shape[1] + 1):
        since = logs[:, :end].flip(1).cumsum(1).flip(1)
        current = first * since[:, 0].exp() + (added[:, :end] * (since - logs[:, :end]).exp()).sum(
            1
        )
        y[:, end - 1] = (current * by_channel(C[:, end - 1], 1)).sum(-1)
    state[...] = current
    y = y if D is None else y + x * by_channel(D, 0)
    return y if gate is None else y * F.silu(gate)


def doubled(*tensors):
    return [t if t is None else t.double() for t in tensors]


def norm(x, weight, bias, eps, rms):
    x, weight, bias = doubled(x, weight, bias)
    if rms:
        return F.rms_norm(x, x.shape[-1:], weight, eps) + (0 if bias is None else bias)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def gated_norm(x, gate, weight, eps, group_size, gate_first, sigmoid):
    x, gate, weight = doubled(x, gate, weight)
    share = torch.special.expit(gate) * (1 if sigmoid else gate)
    groups = (x * share if gate_first else x).split(group_size, -1)
    y = torch.cat([F.rms_norm(group, [group_size], eps=eps) for group in groups], -1)
    return y * (1 if gate_first else share) * (1 if weight is None else weight)


def gated_delta_rule_(query, key, value, log_decay, beta, scale, normalize, state):
    """As the paper has it: the state is multiplied by a decayed Householder matrix."""
    query, key, value, log_decay, beta = doubled(query, key, value, log_decay, beta)
    (batch, tokens, heads, _), size = value.shape, key.shape[3]
    final, y = state.to(torch.float64, copy=True), torch.zeros_like(value)
    for b, h, t in np.ndindex(batch, heads, tokens):
        q, k = (x[b, t, h * key.shape[2] // heads] for x in (query, key))
        if normalize:
            q, k = (x / math.hypot(x.norm(), 1e-3) for x in (q, k))
        kept = log_decay[b, t, h].exp() * (torch.eye(size) - beta[b, t, h] * k.outer(k))
        final[b, h] = kept @ final[b, h] + beta[b, t, h] * k.outer(value[b, t, h])
        y[b, t, h] = scale * q @ final[b, h]
    state.copy_(final)
    return y


def norm_forward(x, weight, bias, eps, rms):
    mean = x.double().mean(-1) * (not rms)
    spread = ((x.double() - mean[..., None]) ** 2).mean(-1)
    return norm(x, weight, bias, eps, rms), mean, (spread + eps) ** -0.5


def add_norm_forward(x, residual, *rest):
    y, *statistics = norm_forward(x + residual, *rest)
    return y, x + residual, *statistics


def add_norm(*args):
    return add_norm_forward(*args)[:2]


def norm_backward(grad, grad_sum, x, mean, rstd, weight, wanted, rms):
    ones = torch.ones(x.shape[-1])
    leaves = [t.requires_grad_() for t in doubled(x, ones if weight is None else weight, ones)]

    def spread(x):
        centred = x if rms else x - x.mean(-1, keepdim=True)
        return centred, centred.square().mean(-1, keepdim=True)

    eps = rstd.double()[..., None] ** -2 - spread(x.double())[1]  # the one that gave this rstd
    with torch.enable_grad():
        centred, variance = spread(leaves[0])
        y = centred / (variance + eps).sqrt() * leaves[1] + leaves[2]
        grads = list(torch.autograd.grad(y, leaves, grad.double()))
    grads[0] = grads[0] + (0 if grad_sum is None else grad_sum)
    return [g if wanted >> bit & 1 else torch.empty(0) for bit, g in enumerate(grads)]


def bias_activation(x, bias, kind, gated):
    x = x.double() + (0 if bias is None else bias)
    factor, x = x.unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2) if gated else (1, x)
    cubic = (2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)
    shares = 1, x > 0, torch.special.ndtr(x), (2 * cubic).sigmoid(), x.sigmoid()
    return factor * (x.clamp(min=0) if kind == 1 else x * shares[kind])


def gated_activation(gate, value, kind):
    return bias_activation(gate, None, kind, False) * value.double()


def float_table(exponent_bits, digits, largest):
    """The value of each code."""
    if not exponent_bits:
        return np.arange(256).astype(np.int8) / 64
    exponent, fraction = np.divmod(np.arange(2 ** (exponent_bits + digits)), 2**digits)
    power = np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1)
    sizes = ((exponent > 0) + fraction / 2**digits) * 2.0**power
    sizes = np.where(sizes > largest, np.where(fraction == 0, np.inf, np.nan), sizes)
    return np.concatenate([sizes, -sizes])


def encode_floats(x, noise, size, exponent_bits, digits, largest, is_mx):
    table, values = float_table(exponent_bits, digits, largest), x.float().numpy().reshape(-1, size)
    bits, half = int(math.log2(len(table))), len(table) // 2
    grid, is_bad = table[:half][table[:half] <= largest], ~np.isfinite(values).all(1, keepdims=True)
    values = np.where(is_bad, f32(0), values)
    most = np.abs(values).max(1, keepdims=True)
    if is_mx:
        power = np.maximum(np.floor(np.log2(most.astype(float))) - int(math.log2(largest)), -127)
        values, scale = (values / 2**power).astype(f32), np.where(is_bad, 255, power + 127)
    else:
        step = np.maximum(most / f32(largest), f32(2**-126))
        values, scale = values / step, np.where(is_bad, np.nan, step)
    sizes = np.minimum(np.abs(values), largest)
    below = np.minimum(grid.searchsorted(sizes, "right") - 1, len(grid) - 2)
    share = (sizes - grid[below]) / (grid[below + 1] - grid[below])
    is_up = (share > 0.5) | (share == 0.5) & (below % 2 == 1)
    codes = below + (is_up if noise is None else noise.numpy().reshape(-1, size) < share)
    codes = np.where(np.signbit(values), codes + half if exponent_bits else -codes % 256, codes)
    packed = np.packbits(codes[..., None] >> np.arange(bits) & 1, bitorder="little")
    scale = like_rows(x, scale, x.shape[-1] // size, torch.uint8 if is_mx else torch.float32)
    return like_rows(x, packed, x.shape[-1] * bits // 8, torch.uint8), scale


def decode_floats(codes, scale, size, exponent_bits, digits, largest, dtype):
    table, steps = float_table(exponent_bits, digits, largest), scale.double().numpy()
    bits = int(math.log2(len(table)))
    fields = np.unpackbits(codes.numpy(), bitorder="little").reshape(-1, bits) @ 2 ** np.arange(
        bits
    )
    if scale.dtype is torch.uint8:
        steps = np.where(steps == 255, np.nan, 2 ** (steps - 127))
    values = table[fields].reshape(-1, size) * steps.reshape(-1, 1)
    return like_rows(codes, values, scale.shape[-1] * size, dtype)


def rows_of(tensor):
    return tensor.float().reshape(tensor.shape[:-1].numel(), tensor.shape[-1]).numpy()


def like_rows(tensor, rows, width, dtype=torch.float32):
    return torch.tensor(np.array(rows, dtype=f32)).to(dtype).view(*tensor.shape[:-1], width)


def group_range(x, size):
    starts = range(0, x.shape[-1], size)
    groups = [[row[start : start + size] for start in starts] for row in rows_of(x)]
    return [
        like_rows(
            x,
            [[end(g) if np.isfinite(g).all() else np.nan for g in r] for r in groups],
            len(starts),
        )
        for end in (np.min, np.max)
    ]


def uniform(seed, position):
    def mix(state):
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            state = (state ^ state >> shift) * factor % 2**32
        return state

    return (mix(mix((position + seed[0]) % 2**32) ^ seed[1] % 2**32) >> 8) / 2**24


def encode(x, step, offset, seed, bits, size, low, high):
    offsets, rows = rows_of(step * 0 if offset is None else offset), []
    for number, (values, steps) in enumerate(zip(rows_of(x), rows_of(step), strict=True)):
        fields = []
        for i, value in enumerate(values):
            exact = (value - offsets[number, i // size]) / (steps[i // size] or f32("inf"))
            exact = 0.0 if math.isnan(exact) else min(max(float(exact), low), high)
            code = round(exact)
            if seed is not None:
                chance = f32(exact) - f32(code := math.floor(exact))
                code += uniform(seed.tolist(), number * len(values) + i) < chance
            fields += [code >> bit & 1 for bit in range(bits)]
        rows.append(np.packbits(np.array(fields, dtype=np.uint8), bitorder="little"))
    return like_rows(x, rows, math.ceil(x.shape[-1] * bits / 8), torch.uint8)


def quantize(x, seed, bits, size, symmetric):
    least, greatest = group_range(x, size)
    top = 2 ** (bits - symmetric) - 1
    span = torch.maximum(least.abs(), greatest.abs()) if symmetric else greatest - least
    largest = float(np.nextafter(np.finfo(f32).max, 0, dtype=f32))  # so that `top` steps are finite
    step = (span.double().clamp(max=largest) / top).float().where(span.isfinite(), torch.nan)
    offset = torch.zeros_like(step) if symmetric else least
    return encode(x, step, offset, seed, bits, size, -top * symmetric, top), step, offset


def dequantize(codes, step, offset, bits, size, width, signed, dtype):
    fields = np.unpackbits(rows_of(codes).astype(np.uint8), 1, width * bits, "little")
    worth = [2**bit for bit in range(bits - 1)] + [(-1 if signed else 1) * 2 ** (bits - 1)]
    values = (fields.reshape(len(fields), width, bits) @ np.array(worth)).astype(f32)
    group = np.arange(width) // size
    values = values * rows_of(step)[:, group] + (0 if offset is None else rows_of(offset)[:, group])
    return like_rows(codes, values, width, dtype)


def fake_quantize(x, seed, bits, size, symmetric):
    parts = quantize(x, seed, bits, size, symmetric)
    return dequantize(*parts, bits, size, x.shape[-1], symmetric, x.dtype)


def fake_quantize_(x, *rest):
    x.copy_(fake_quantize(x, *rest))


def weight_rows(weight, indices, dtype, out_features, in_features, bits, group_size):
    """Reads the bytes one at a time, as the layout's description says."""
    stored, values = weight.tolist(), []
    for row in indices.flatten().tolist():
        for column in range(in_features):
            group, at = stored[row // 16][column // group_size], column % group_size
            headers = len(group) - -(-group_size // 32) * 64 * bits
            header, block = bytes(group[row % 16 * 4 :][:4]), headers + at // 32 * 64 * bits
            byte = group[block + at % (4 * bits) // 4 * 64 + row % 16 * 4 + at % 4]
            if bits == 8:
                values.append(f32(byte - 256 * (byte > 127)) * f32(*struct.unpack("<f", header)))
            else:
                scale, offset = struct.unpack("<2f", b"\0\0" + header[:2] + b"\0\0" + header[2:])
                if headers == 128:
                    scale, offset = struct.unpack(
                        "<2f", header + bytes(group[64 + row % 16 * 4 :][:4])
                    )
                values.append(f32(byte >> at % 32 // 16 * 4 & 15) * f32(scale) + f32(offset))
    return torch.tensor(np.array(values, dtype=f32)).to(dtype).view(*indices.shape, in_features)


def in_int8(x, group_size):
    parts = x.float().split(group_size, -1)
    return torch.cat([fake_quantize(part, None, 8, 32, True) for part in parts], -1)


def quantized_linear(x, weight, bias, *layout):
    matrix = weight_rows(weight, torch.arange(layout[0]), torch.float64, *layout)
    return F.linear(in_int8(x, layout[3]).double(), matrix, *doubled(bias))


def transposed_linear(grad, weight, *layout):
    return grad.double() @ weight_rows(weight, torch.arange(layout[0]), torch.float64, *layout)


def expert_linear(x, weight, choices, *layout):
    every = torch.stack([quantized_linear(x, matrix, None, *layout) for matrix in weight], -1)
    chosen = F.one_hot(choices, len(weight)).unsqueeze(2)
    return (every * chosen).sum(-1)


def quantized_linears(x, weights, biases, sizes, *format):
    layers = zip(weights, biases or [None] * len(sizes), sizes, strict=True)
    return torch.cat([quantized_linear(x, *layer, *format) for layer in layers], -1)


def in_steps_of_rows(x):
    """Gathers each class's sets by their columns, as the description says."""
    rows, width = rows_of(x), x.shape[-1]
    firsts = np.array([column for column in range(0, width, 2) if column % 32 < 16])
    classes, rounded = firsts // 32 % 2 * 8 + firsts % 16 // 2, []
    for row in rows:
        a, b, c, d = (row[firsts + by] for by in (0, 16, 1, 17))
        sizes = (abs(a) + abs(b)) + (abs(c) + abs(d)) + abs((a + b) + (c + d))
        ranked = sorted((sizes[classes == k].max(initial=0) for k in range(16)), reverse=True)
        span = min(ranked[16 * width // (width + 1536)], f32(1.5) * ranked[12])
        step = max(span / f32(256), ranked[0] / f32(2**22), f32(2**-126))
        step = step if np.isfinite(row).all() else f32("nan")
        rounded.append(np.rint(row * (f32(1) / step)).astype(float) * step)
    return torch.tensor(np.array(rounded, dtype=float)).view(x.shape)


def per_token_linear(x, weight, bias, size, width, group):
    matrix = weight_rows(weight, torch.arange(size), torch.float64, size, width, 8, group)
    return F.linear(in_steps_of_rows(x), matrix, *doubled(bias))


def per_token_linears(x, weights, biases, sizes, *format):
    layers = zip(weights, biases or [None] * len(sizes), sizes, strict=True)
    return torch.cat([per_token_linear(x, *layer, *format) for layer in layers], -1)


def per_token_feed_forward(x, up, up_bias, kind, down, down_bias, size, hidden, width, group):
    wide = per_token_linear(x, up, up_bias, hidden, width, group).to(x.dtype)
    activated = bias_activation(wide, None, kind, False).to(x.dtype)
    return per_token_linear(activated, down, down_bias, size, hidden, group)


def planar_rows(weight, grid, indices, dtype, out_features, in_features, bits, group_size):
    """Reads the words one at a time, as the planes' description says."""
    words, numbers, values = weight.tolist(), grid.float().tolist(), []
    for row in indices.flatten().tolist():
        for column in range(in_features):
            run, plane = divmod(column // 32, 16 // bits)
            code = words[row // 16][run][row % 16 * 32 + column % 32] >> plane * bits & 2**bits - 1
            scale, offset, *_ = *numbers[row // 16][column // group_size][row % 16], 0
            values.append(f32(code - 256 * (code > 127)) * f32(scale) + f32(offset))
    return torch.tensor(np.array(values, dtype=f32)).to(dtype).view(*indices.shape, in_features)


def planar_linear(x, weight, grid, bias, *layout):
    matrix = planar_rows(weight, grid, torch.arange(layout[0]), torch.float64, *layout)
    x = in_int8(x, layout[3]) if x.dtype == torch.float32 else x
    return F.linear(x.double(), matrix, *doubled(bias))


def planar_linears(x, weights, grids, biases, sizes, *format):
    layers = zip(weights, grids, biases or [None] * len(sizes), sizes, strict=True)
    return torch.cat([planar_linear(x, *layer, *format) for layer in layers], -1)


def planar_experts(x, weight, grid, choices, *layout):
    every = [planar_linear(x, *expert, None, *layout) for expert in zip(weight, grid, strict=True)]
    return (torch.stack(every, -1) * F.one_hot(choices, len(weight)).unsqueeze(2)).sum(-1)


IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
FP4_LEVELS = [sign * 2 * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def compact_tile(stored, width, bits, group_size, levels, scales):
    """Walks through one tile's bytes, as the description of compact tiles says."""
    stream, blocks = io.BytesIO(stored.numpy().tobytes()), []

    def take(kind, *shape):
        size = math.prod(shape) * np.dtype(kind).itemsize
        return np.frombuffer(stream.read(size), kind).reshape(shape)

    halves, kind = 1 + (group_size == 16), ("<f4", "<f2", "u1", "i1")[scales]
    for block in range(math.ceil(width / 32)):
        if scales == 3 and block % 8 == 0:
            units = take("<f2", 1 + (levels == 1), 16).astype(f32)
        if block % math.ceil(group_size / 32) == 0:
            numbers = take(kind, 1 + (levels == 1), halves, 16).astype(f32)
            if scales == 2:
                numbers = (2 ** (numbers.astype(float) - 128)).astype(f32)
            scale, *offset = numbers * units[:, None] if scales == 3 else numbers
            if levels == 2:
                offset = [-take("u1", halves, 16).astype(f32) * scale]
        lines = take("u1", bits, 16, 4).astype(int)
        for quad in range(8):
            code = lines[quad] ^ 128 if bits == 8 else lines[quad % 4] >> quad // 4 * 4 & 15
            if bits in (5, 6):
                line, shift = divmod(quad * (bits - 4), 8)
                code |= (lines[4 + line] >> shift) % 2 ** (bits - 4) << 4
            if levels >= 3:
                code = np.array(IQ4_LEVELS if levels == 3 else FP4_LEVELS)[code]
            level, half = f32(code - 2 ** (bits - 1) * (levels == 0)), quad * halves // 8
            blocks.append(
                level * scale[half, :, None] + (offset[0][half, :, None] if offset else 0)
            )
    assert not stream.read()
    return torch.tensor(np.hstack(blocks)[:, :width])


def compact_rows(weight, indices, dtype, out_features, *format):
    return torch.cat([compact_tile(tile, *format) for tile in weight])[indices].to(dtype)


def compact_transposed(grad, weight, *format):
    return grad.double() @ compact_rows(weight, torch.arange(format[0]), torch.float64, *format)


def compact_product(rounds_halves, x, weight, bias, *format):
    matrix = compact_rows(weight, torch.arange(format[0]), torch.float64, *format)
    x = in_int8(x, format[1]) if rounds_halves or x.dtype == torch.float32 else x
    return F.linear(x.double(), matrix, *doubled(bias))


def compact_products(linear, x, weights, biases, sizes, width, *formats):
    layers = zip(weights, biases or [None] * len(sizes), sizes, *formats, strict=True)
    return torch.cat([linear(x, *layer[:3], width, *layer[3:]) for layer in layers], -1)


def compact_routed(linear, x, weight, choices, *format):
    every = torch.stack([linear(x, matrix, None, *format) for matrix in weight], -1)
    return (every * F.one_hot(choices, len(weight)).unsqueeze(2)).sum(-1)


compact_linear = partial(compact_product, True)
compact_linears = partial(compact_products, compact_linear)
compact_experts = partial(compact_routed, compact_linear)
compact_device_linear = partial(compact_product, False)
compact_device_linears = partial(compact_products, compact_device_linear)
compact_device_experts = partial(compact_routed, compact_device_linear)


def table_row(stored, start, row, width, bits):
    if bits > 8:
        return np.frombuffer(stored, f"<f{bits // 8}", width, start + row * width * bits // 8)
    size = 4 + math.ceil(width * bits / 8)
    scale, bias = struct.unpack_from("<2e", stored, start + row * size)
    codes = int.from_bytes(stored[start + row * size + 4 : start + (row + 1) * size], "little")
    return np.array([(codes >> bits * i) % 2**bits * scale + bias for i in range(width)])


def embedding_lookup(weights, layout, remapping, indices, offsets, scales, status, *sizes):
    pooling, width, stored, ends = *sizes[:2], weights.numpy().tobytes(), offsets.tolist()
    bags, batch = len(ends) - 1, (len(ends) - 1) // len(layout)
    good = [0 <= ends[bag] <= ends[bag + 1] <= len(indices) for bag in range(bags)]
    y, bad_indices = np.zeros((len(indices) if pooling == 2 else batch, width)), 0
    for bag in (bag for bag in range(bags) if (all(good) if pooling == 2 else good[bag])):
        _, start, rows, own, bits, column, remap_start, limit = layout[bag // batch].tolist()
        for position in range(ends[bag], ends[bag + 1]):
            if not 0 <= (row := int(indices[position])) < limit:
                bad_indices += 1
            elif (row := row if remap_start < 0 else int(remapping[remap_start + row])) >= 0:
                assert row < rows
                values = table_row(stored, start, row, own, bits).astype(float)
                values *= 1 if scales is None else float(scales[position])
                values /= ends[bag + 1] - ends[bag] if pooling == 1 else 1
                y[position if pooling == 2 else (bag % batch, slice(column, column + own))] += (
                    values
                )
    if status is not None:
        status += torch.tensor([bad_indices, good.count(False)])
    return torch.tensor(y)


def uses(tables, features, indices, offsets, scales, pooling):
    """Each index's table, row, place in the result and factor; or None if one is bad."""
    ends, batch, found = offsets.tolist(), (len(offsets) - 1) // len(features), []
    if ends != sorted(ends) or (ends[0], ends[-1]) != (0, len(indices)):
        return None
    for bag in range(len(ends) - 1):
        table, length = features[bag // batch], ends[bag + 1] - ends[bag]
        column = sum(tables[earlier].shape[1] for earlier in features[: bag // batch])
        for i in range(ends[bag], ends[bag + 1]):
            if not 0 <= indices[i] < len(tables[table]):
                return None
            place = bag % batch, slice(column, column + tables[table].shape[1])
            factor = (1 if scales is None else float(scales[i])) / (length if pooling == 1 else 1)
            found.append((table, int(indices[i]), i if pooling == 2 else place, factor))
    return found


def pool_rows(tables, features, indices, offsets, scales, pooling):
    widths = [tables[table].shape[1] for table in features]
    found = uses(tables, features, indices, offsets, scales, pooling)
    shape = (
        (len(indices), widths[0])
        if pooling == 2
        else (len(offsets[1:]) // len(features), sum(widths))
    )
    y = torch.zeros(shape, dtype=torch.float64)
    for table, row, place, factor in found or ():
        y[place] += tables[table][row].double() * factor
    return y, torch.tensor(found is None)


def update_rows_(tables, moments, steps, grad, *rest):
    found, (rule, lr, eps, decay, *betas), totals = uses(tables, *rest[:5]), rest[5:], {}
    for table, row, place, factor in found or ():
        totals[table, row] = totals.get((table, row), 0) + grad[place].double() * factor
    for (table, row), total in totals.items():
        value, own = tables[table][row].to(torch.float64, copy=True), moments[table :: len(tables)]
        value.grad, state = total, [moment[row].double() for moment in own]
        if rule == 1:
            adagrad(value, state, float(steps), lr, 0, 0, eps, decay, False)
        elif rule == 3:
            adam(value, state, float(steps), lr, 0, *betas, eps, decay, True, False, True)
        else:
            total, state = (
                total + decay * value,
                [s + (total + decay * value).square().mean() for s in state],
            )
            value -= lr * total / (state[0].sqrt() + eps if state else 1)
        for tensor, result in zip([tables[table], *own], [value, *state], strict=True):
            tensor[row] = result
    steps += found is not None


def posted(x, segment, rank, step, tag, kind):
    """Posts x as the layout's description says, and reads every rank's."""
    memory, half = segment.numpy(), (segment.shape[1] - 128) // 2
    note, slot, parts = 64 + step % 2 * 32, 128 + step % 2 * half, []
    struct.pack_into("<I", memory[rank], 0, step % 2**32)
    struct.pack_into("<4q", memory[rank], note, tag, kind, len(x), x[0].nbytes)
    memory[rank, slot : slot + x.nbytes] = x.flatten().view(torch.uint8)
    for row in memory:
        rows, size = struct.unpack_from("<2q", row, note + 16)
        data = torch.tensor(row[slot : slot + rows * size])
        parts.append(data.view(x.dtype).view(rows, size // x.element_size()) if size else x[:, :0])
    return parts


def shared_sum(out, x, segment, rank, step, tag, _):
    kind = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}[x.dtype]
    parts = posted(x.view(1, -1), segment, rank, step, tag, kind)
    out.copy_(sum(part.float() for part in parts).view(out.shape))


def shared_gather(out, x, segment, rank, step, tag, _):
    out.copy_(torch.hstack(posted(x, segment, rank, step, tag, 0)))


OPERATORS = {name: op for op in all_ops().values() for name in op.kernel_operators}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, for the samples' NaNs
@pytest.mark.parametrize("name", OPERATORS)
def test_the_reference_against_its_formula(name):
    builder, formula = OPERATORS[name], FORMULAS.get(name) or globals()[name]
    samples = [sample for sample in samples_of(builder) if sample.operator == name]
    assert samples
    for sample in samples:
        kernel = reference_kernel(builder)
        check_sample(builder, kernel, replace(sample, oracle=formula, exact=False))
        if sample.exact:  # the formula in the kernel's place must give the reference's own bits
            check_sample(builder, replace(kernel, functions={name: formula}), sample)
