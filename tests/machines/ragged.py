"""Valid calls of ragged sizes, as hypothesis strategies that reuse each op's sample makers.

An op that is not named here is driven from its own samples alone.
"""

import itertools
from functools import partial

import torch
from hypothesis import strategies as st

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample, all_ops
from opdeck.ops._common.sampling import normal
from opdeck.ops.all_reduce import samples as all_reduce_samples
from opdeck.ops.attention import narrow
from opdeck.ops.causal_conv import samples as conv_samples
from opdeck.ops.causal_conv.operators import MAX_TAPS
from opdeck.ops.delta_rule import samples as delta_rule_samples
from opdeck.ops.embedding import samples as embedding_samples
from opdeck.ops.embedding_training.samples import pair
from opdeck.ops.float_linear import samples as float_samples
from opdeck.ops.float_quantizer import reference as floats
from opdeck.ops.float_quantizer.functions import FORMATS
from opdeck.ops.linear import compact_samples
from opdeck.ops.linear import samples as linear_samples
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.ops.low_rank import samples as low_rank_samples
from opdeck.ops.norm import samples as norm_samples
from opdeck.ops.paged_attention import samples as paged_samples
from opdeck.ops.per_token_linear import samples as per_token_samples
from opdeck.ops.quantizer import samples as quantizer_samples
from opdeck.ops.repack import samples as repack_samples
from opdeck.ops.replay.reference import Function
from opdeck.ops.selective_scan import samples as scan_samples

DTYPES = st.sampled_from(FLOAT_TYPES)
WIDTHS = st.integers(1, 70) | st.integers(71, 700)
CAPS = st.sampled_from([0.0, 3.0])
FEW = st.integers(1, 4)
LEADING = st.lists(st.integers(0, 5), max_size=2) | st.lists(st.integers(6, 130), max_size=1)


def _broadcast(draw, shape):
    return [draw(st.sampled_from([1, size])) for size in shape]


def activation(draw, generator):
    x = normal(generator, *draw(LEADING), 2 * draw(WIDTHS), dtype=draw(DTYPES))
    bias = normal(generator, x.shape[-1], dtype=x.dtype) if draw(st.booleans()) else None
    biased = Sample("bias_activation", (x, bias, draw(st.integers(0, 4)), draw(st.booleans())))
    gated = Sample("gated_activation", (*x.chunk(2, -1), draw(st.integers(0, 4))))
    return [Sample("gated_silu", (x,)), Sample("gelu", (x,)), biased, gated]


def delta_rule(draw, generator):
    key_heads, tokens = draw(FEW), draw(st.integers(0, 5) | st.integers(63, 66))
    head = draw(st.integers(1, 40)), draw(st.integers(1, 70))
    sizes = delta_rule_samples.Sizes(draw(FEW), tokens, key_heads, key_heads * draw(FEW), *head)
    return [delta_rule_samples.sample(generator, sizes, draw(DTYPES), draw(st.booleans()))]


def embedding_training(draw, generator):
    pooling, width = draw(st.integers(0, 2)), draw(WIDTHS)
    widths = st.just(width) if pooling == 2 else WIDTHS
    shapes = draw(st.lists(st.tuples(st.integers(1, 40), widths), min_size=1, max_size=3))
    features = draw(st.lists(st.integers(0, len(shapes) - 1), min_size=1, max_size=4))
    options = {"pooling": pooling, "rule": draw(st.integers(0, 3)), "dtype": draw(DTYPES)}
    return pair(generator, shapes, features, draw(st.integers(0, 30)), longest=8, **options)


def float_quantizer(draw, generator):
    name, size = draw(st.sampled_from(list(FORMATS))), 4 * draw(WIDTHS)
    x = normal(generator, *draw(LEADING), size * draw(FEW), dtype=draw(DTYPES))
    args = (x, None, size, *FORMATS[name], name.startswith("mx"))
    back = (*floats.encode_floats(*args), size, *FORMATS[name], x.dtype)
    return [Sample("encode_floats", args, exact=True), Sample("decode_floats", back, exact=True)]


def optimizer(op, draw, generator):
    dtype, sampler = draw(DTYPES), all_ops()[op].samplers()[0]
    sizes = draw(st.lists(WIDTHS | st.integers(0, 40_000), min_size=1, max_size=4))
    sample = sampler.sample(
        generator,
        "",
        [normal(generator, size, dtype=dtype) for size in sizes],
        grad=draw(DTYPES),
        state=draw(st.sampled_from([dtype, torch.float32, torch.uint8])),
        has_all=draw(st.booleans()),
    )
    return [sample, sampler.packed(sample)]


def all_reduce(draw, generator):
    dtype, rows, step = draw(DTYPES), draw(FEW), draw(FEW)
    widths = sorted(draw(st.lists(WIDTHS, min_size=1, max_size=5)))
    uneven = [normal(generator, rows, width, dtype=dtype) for width in widths]
    equal = [normal(generator, 1, widths[0], dtype=dtype) for _ in widths]
    return [
        all_reduce_samples.step_sample("shared_sum", equal[0] * 0, equal, step, ""),
        all_reduce_samples.step_sample("shared_gather", torch.cat(uneven, 1) * 0, uneven, step, ""),
    ]


def attention(draw, generator):
    batch, kv_heads, tokens, size = draw(FEW), draw(FEW), draw(WIDTHS), draw(st.integers(1, 130))
    dtype = draw(DTYPES)
    query = normal(generator, batch, kv_heads * draw(FEW), 1, size, dtype=dtype)
    key, value = (normal(generator, batch, kv_heads, tokens, size, dtype=dtype) for _ in "kv")
    mask = normal(generator, batch, 1, 1, tokens, dtype=dtype) > 0 if draw(st.booleans()) else None
    one_token = Sample("decode_attention", (query, key, value, mask, 0.2))
    length, heads = draw(st.integers(0, 50)), query.shape[1]
    query = normal(generator, batch, heads, length, size, dtype=dtype)
    value = normal(generator, batch, kv_heads, tokens, draw(st.integers(1, 130)), dtype=dtype)
    mask, bias = (
        normal(generator, *_broadcast(draw, query.shape[:3]), tokens, dtype=dtype)
        if draw(st.booleans())
        else None
        for _ in range(2)
    )
    causal = draw(st.booleans())
    window = draw(st.integers(0, 80)) if causal else 0
    options = (None if mask is None else mask > 0, bias, 0.2, causal, window, draw(CAPS))
    sinks = normal(generator, heads, dtype=dtype)
    with_sinks = Sample("attention_with_sinks", (query, key, value, *options, sinks))
    stored = draw(st.sampled_from(narrow.STORED_TYPES))
    cache = (narrow.pack_heads(t) if stored is torch.uint8 else t.to(stored) for t in (key, value))
    return [
        *(one_token, Sample("attention", (query, key, value, *options)), with_sinks),
        Sample("narrow_attention", (query, *cache, *options, sinks)),
        Sample("pack_heads", (value,), exact=True),
    ]


def paged_attention(draw, generator):
    kv_heads, length = draw(FEW | st.just(9)), draw(FEW | st.integers(0, 50))
    heads, dtype = kv_heads * draw(FEW), draw(DTYPES)
    widths = [draw(st.integers(1, most)) for most in (6, 70, 130, 130)]
    sizes = paged_samples.Sizes(draw(FEW), heads, kv_heads, length, *widths)
    stored = draw(st.sampled_from((dtype, *narrow.STORED_TYPES)))
    query = normal(generator, sizes.batch, heads, length, sizes.size, dtype=dtype)
    cache = paged_samples.cache_for(generator, sizes, stored)
    sinks = normal(generator, heads, dtype=dtype) if draw(st.booleans()) else None
    return [
        Sample("paged_attention", (query, *cache, 0.2, draw(CAPS), sinks)),
        paged_samples.write_sample(generator, sizes, stored),
    ]


def embedding(draw, generator):
    pooling = draw(st.integers(0, 2))
    pooled = pooling != embedding_samples.NONE
    widths = WIDTHS if pooled else st.just(draw(WIDTHS))
    bits = st.sampled_from(embedding_samples.BITS)
    table = st.builds(embedding_samples.EmbeddingTable, st.integers(1, 40), widths, bits)
    arguments = embedding_samples.lookup_arguments(
        generator,
        draw(st.lists(table, min_size=1, max_size=3)),
        pooling,
        batch=draw(st.integers(0, 20)),
        longest=draw(st.integers(0, 70)),
        dtype=draw(DTYPES),
        index=draw(st.sampled_from([torch.int32, torch.int64])),
        weighted=pooled and draw(st.booleans()),
        pruned=draw(st.booleans()),
        faults=draw(st.sampled_from(["", "indices"])),
    )
    return [Sample("embedding_lookup", arguments)]


def linear(draw, generator):
    width = draw(WIDTHS)
    group_size = draw(st.just(width) | st.integers(1, width))
    layout = linear_samples.Layout(draw(WIDTHS), width, draw(st.sampled_from([4, 8])), group_size)
    x = normal(generator, *draw(LEADING), width, dtype=draw(DTYPES))
    on_tiles = list(linear_samples._every_operator(generator, "", x, layout))
    on_planes = [twin for each in on_tiles for twin in linear_samples.on_planes(each)]
    return [*on_tiles, *on_planes, *_on_compact(draw, generator, x, layout)]


def _on_compact(draw, generator, x, layout):
    scheme, width = draw(st.sampled_from(list(SCHEMES.values()))), layout.in_features
    sizes = itertools.product(compact.BITS, (16, 32, 64, 96, 256, width))
    layouts = [layout._replace(bits=bits, group_size=min(size, width)) for bits, size in sizes]
    layout = draw(st.sampled_from([each for each in layouts if not compact.obstacle(each, scheme)]))
    calls = list(compact_samples.every_operator(generator, "", x, layout, scheme))
    return [*calls, *(twin for each in calls for twin in compact_samples.on_device(each))]


def per_token_linear(draw, generator):
    group_size, leading, dtype = 32 * draw(FEW), tuple(draw(LEADING)), draw(DTYPES)
    layout = linear_samples.Layout(draw(WIDTHS), group_size * draw(FEW), 8, group_size)
    x = normal(generator, *leading, layout.in_features, dtype=dtype)
    sizes = (layout.out_features, 32 * draw(FEW), 32 + 32 * draw(FEW))
    block = per_token_samples.feed_forward(generator, leading, sizes, "relu", dtype)
    return [*per_token_samples.products(generator, "", x, layout), block]


def norm(draw, generator):
    x = normal(generator, *draw(LEADING), draw(WIDTHS), dtype=draw(DTYPES))
    parameters = draw(st.sampled_from([None, x.dtype, torch.float32]))
    weight = normal(generator, x.shape[-1], dtype=parameters) if parameters else None
    size = draw(st.sampled_from([n for n in range(1, 701) if x.shape[-1] % n == 0]))
    gating = (x.flip(-1), weight, 1e-5, size, draw(st.booleans()), draw(st.booleans()))
    plain = norm_samples._every_operator(generator, "", x, parameters)
    return [*plain, Sample("gated_norm", (x, *gating))]


def quantizer(draw, generator):
    x = normal(generator, *draw(LEADING), draw(WIDTHS), dtype=draw(DTYPES))
    seed = torch.randint(2**32, (2,), generator=generator) if draw(st.booleans()) else None
    grid = (draw(st.sampled_from([2, 4, 8])), draw(WIDTHS), draw(st.booleans()))
    return quantizer_samples._every_operator("", x, seed, *grid)


def replay(draw, generator):
    shape, dtype = (*draw(st.lists(FEW, max_size=3)), draw(WIDTHS)), draw(DTYPES)
    out, x = (normal(generator, *shape, dtype=dtype) for _ in range(2))
    y = normal(generator, *_broadcast(draw, shape), dtype=dtype).expand(shape)
    dim = draw(st.integers(0, len(shape) - 1))
    index = torch.tensor([draw(st.integers(0, shape[dim] - 1))])
    return [
        Sample("elementwise_", (out, x, y, draw(st.integers(0, Function.FLOOR))), exact=True),
        Sample("elementwise_", (out.to(draw(DTYPES)), y, y, 0), exact=True),
        Sample("elementwise_", (out > 0, x.int(), y.long(), draw(st.integers(1, 9))), exact=True),
        Sample("choose_", (out, x > y, x, y), exact=True),
        Sample("place_", (out, dim, index, x.narrow(dim, 0, 1)), exact=True),
    ]


def rotary(draw, generator):
    batch, heads, kv_heads = draw(FEW), draw(FEW), draw(FEW)
    tokens, size, dtype = draw(st.integers(0, 40)), 2 * draw(st.integers(1, 70)), draw(DTYPES)
    qkv = normal(generator, batch, tokens, (heads + 2 * kv_heads) * size, dtype=dtype)
    cos, sin = normal(generator, 2, draw(st.sampled_from([1, batch])), tokens, size, dtype=dtype)
    by_head = qkv.unflatten(2, (heads + 2 * kv_heads, size))
    width, orders = 2 * draw(st.integers(1, size // 2)), (draw(st.booleans()), draw(st.booleans()))
    columns = width // draw(st.integers(1, 2))
    tables = (t[:, :, None, :columns].expand(*by_head.shape[:3], -1) for t in (cos, sin))
    return [
        Sample("rotate_pairs", (by_head, *tables, width, *orders), exact=True),
        Sample("split_rotary", (qkv, cos, sin, heads, kv_heads)),
        Sample("rotate", (by_head, cos.unsqueeze(2), sin.unsqueeze(2))),
    ]


def low_rank(draw, generator):
    rows, width, dtype = (draw(st.integers(0, 19)),), draw(WIDTHS), draw(DTYPES)
    shapes = draw(st.lists(st.tuples(st.integers(1, 70), WIDTHS), min_size=1, max_size=2))
    return [
        low_rank_samples.product(generator, rows, shapes[0][0], width, dtype),
        low_rank_samples.sums(generator, rows, width, shapes, dtype, draw(DTYPES)),
    ]


def float_linear(draw, generator):
    rows, height, width = draw(LEADING), draw(WIDTHS), draw(WIDTHS)
    ends = draw(st.none() | st.lists(st.integers(-1, 130), max_size=3))
    layout = draw(DTYPES), draw(st.booleans())
    return [float_samples.product(generator, rows, height, width, *layout, ends=ends)]


def repack(draw, generator):
    sizes = draw(st.integers(0, 40)), draw(st.integers(0, 9)), draw(st.integers(1, 220))
    flag_mask = draw(st.sampled_from([0, 0xFF, 0x7C00]))
    return [repack_samples.call(generator, *sizes, flag_mask, has_gaps=draw(st.booleans()))]


def causal_conv(draw, generator):
    shape = (draw(FEW), draw(st.integers(0, 20)), draw(WIDTHS))
    taps = draw(st.integers(1, 5) | st.integers(6, MAX_TAPS))
    sizes = (shape, taps, taps + draw(st.integers(-1, 2)))
    return [conv_samples.call(generator, *sizes, draw(DTYPES), is_plain=draw(st.booleans()))]


def selective_scan(draw, generator):
    groups, head_channels = draw(FEW), draw(st.just(1) | st.integers(2, 21))
    heads = groups * draw(st.integers(1, 21 // head_channels + 1))
    tokens, size = draw(st.integers(0, 9) | st.integers(63, 69)), draw(st.integers(1, 70))
    sizes = scan_samples.Sizes(draw(FEW), tokens, heads, head_channels, groups, size)
    return [scan_samples.call(generator, sizes, draw(DTYPES), is_plain=draw(st.booleans()))]


MAKERS = {
    maker.__name__: maker
    for maker in (
        activation,
        causal_conv,
        delta_rule,
        embedding_training,
        float_linear,
        float_quantizer,
        all_reduce,
        attention,
        embedding,
        linear,
        low_rank,
        norm,
        paged_attention,
        per_token_linear,
        quantizer,
        repack,
        replay,
        rotary,
        selective_scan,
    )
} | {op: partial(optimizer, op) for op in ("adagrad", "adam", "lamb", "lion")}


@st.composite
def ragged_samples(draw, op):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    operators = all_ops()[op].kernel_operators
    samples = [s for s in MAKERS[op](draw, generator) if not operators[s.operator].device_only]
    return samples[draw(st.integers(0, len(samples) - 1))]
