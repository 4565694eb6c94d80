"""Values, against torch's own embedding_bag on dequantized tables."""

import ctypes
import mmap
import struct

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from opdeck.embeddings.serving import table_batched
from opdeck.nn import TableBatchedEmbedding

BITS = (2, 4, 8, 16, 32)
POOLINGS = ("sum", "mean", "none")


def expected(module, indices, offsets, weights=None):
    batch = (len(offsets) - 1) // len(module.feature_table_map)
    parts = []
    for feature, number in enumerate(module.feature_table_map):
        table = F.pad(module.dequantize(number).double(), (0, 0, 0, 1))  # row -1 is zeros
        if (mapping := module.index_remapping(number)) is not None:
            table = table[mapping.long()]
        bounds = offsets[feature * batch : (feature + 1) * batch + 1].long()
        own = slice(bounds[0], bounds[-1])
        if module.pooling == "none":
            parts.append(table[indices[own]])
            continue
        scale = None if weights is None else weights[own].double()
        starts = bounds[:-1] - bounds[0]
        sums = F.embedding_bag(indices[own], table, starts, mode="sum", per_sample_weights=scale)
        parts.append(
            sums / bounds.diff().clamp(min=1)[:, None] if module.pooling == "mean" else sums
        )
    return torch.cat(parts, 0 if module.pooling == "none" else 1).to(module.output_dtype)


@pytest.mark.parametrize(
    ("bits", "codes", "values"),
    [
        (8, [0, 7, 255], [-1, 2.5, 126.5]),
        (4, [0x70, 0x0F], [-1, 2.5, 6.5]),
        (2, [0b11_01_00], [-1, -0.5, 0.5]),
    ],
)
def test_a_row_written_by_hand(kernel, bits, codes, values):
    row = tensor([[*struct.pack("<ee", 0.5, -1.0), *codes]], dtype=torch.uint8)
    module = TableBatchedEmbedding.from_quantized([row], bits, widths=3)
    assert module.dequantize(0).tolist() == [values]
    assert module(tensor([0]), tensor([0, 1])).tolist() == [values]


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("width", [1, 3])
def test_narrow_rows(kernel, random_request, width, bits, pooling):
    tables = [torch.randn(7, width), torch.randn(1, width)]
    module = TableBatchedEmbedding.from_float(tables, bits, pooling=pooling)
    request = random_request(module)
    assert_close(module(*request), expected(module, *request))


def test_every_width_is_exact_without_pooling(kernel, random_request):
    for width in [*range(1, 140, 3), 256, 257, 1031]:
        module = TableBatchedEmbedding([(5, width, b) for b in BITS], pooling=None).fill_random()
        request = random_request(module, batch=2, longest=3)
        assert torch.equal(module(*request), expected(module, *request)), width


@given(
    tables=st.lists(
        st.tuples(st.integers(1, 30), st.integers(1, 200), st.sampled_from(BITS)),
        min_size=1,
        max_size=4,
    ),
    pooling=st.sampled_from(POOLINGS),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    index_types=st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 2),
    data=st.data(),
)
def test_any_mix_of_options(kernels, random_request, tables, pooling, dtype, index_types, data):
    torch.manual_seed(0)
    if pooling == "none":
        tables = [(rows, tables[0][1], bits) for rows, _, bits in tables]
    features = data.draw(st.lists(st.integers(0, len(tables) - 1), min_size=1, max_size=6))
    maps = [torch.randint(-1, t[0], (40,)) if data.draw(st.booleans()) else None for t in tables]
    module = TableBatchedEmbedding(
        tables,
        pooling=pooling,
        feature_table_map=features,
        index_remapping=maps,
        output_dtype=dtype,
    ).fill_random()
    indices, offsets = random_request(module, batch=data.draw(st.integers(1, 9)))
    weighted = pooling != "none" and data.draw(st.booleans())
    weights = torch.rand(len(indices)) if weighted else None
    wanted = expected(module, indices, offsets, weights)
    for function in kernels.values():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(table_batched, "lookup", function)
            actual = module(indices.to(index_types[0]), offsets.to(index_types[1]), weights)
        assert_close(actual, wanted)


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(("batch", "longest"), [(1500, 2), (300, 40), (2, 9000)])
def test_requests_over_many_windows_and_threads(kernel, random_request, pooling, batch, longest):
    maps = [None, torch.randint(-1, 500, (900,)), None]
    tables = [(500, 24, 8), (500, 24, 4), (3, 24, 16)]
    module = TableBatchedEmbedding(tables, pooling=pooling, index_remapping=maps).fill_random()
    request = random_request(module, batch, longest)
    if pooling != "none":
        request += (torch.rand(len(request[0])),)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(module(*request))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    wanted = expected(module, *request)
    assert_close(results[0], wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


@pytest.mark.parametrize("pooling", POOLINGS)
def test_empty_bags_batches_and_tables(kernel, pooling):
    module = TableBatchedEmbedding([(4, 3, 4), (0, 3, 8)], pooling=pooling).fill_random()
    nothing = tensor([], dtype=torch.int64)
    width = 3 if pooling == "none" else 6
    assert module(nothing, tensor([0])).shape == (0, width)
    zeros = torch.zeros(0 if pooling == "none" else 2, width)
    assert torch.equal(module(nothing, tensor([0] * 5)), zeros)


def test_a_pruned_row_adds_nothing_but_counts_in_a_mean(kernel):
    table = tensor([[2.0], [torch.nan], [6.0]])
    options = {"pooling": "mean", "index_remapping": [tensor([2, -1, 0])]}
    module = TableBatchedEmbedding.from_float([table], 32, **options)
    weights = tensor([1, torch.inf, 3])
    assert module(tensor([0, 1, 2]), tensor([0, 3]), weights).tolist() == [[4.0]]


def test_nothing_is_read_past_the_tables(kernel):
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 2 * page), dtype=torch.uint8)
    last_page = ctypes.c_void_p(memory.data_ptr() + page)
    assert ctypes.CDLL(None).mprotect(last_page, ctypes.c_size_t(page), 0) == 0
    for bits in BITS:
        for width in (1, 17, 129):
            size = TableBatchedEmbedding([(1, width, bits)]).tables[0].row_bytes + 64
            layout = tensor([[0, 0, 1, width, bits, 0, -1, 1]])
            request = (tensor([0]), tensor([0, 1]), None, None, 0, width, width, torch.float32)
            assert not kernel(memory[page - size : page], layout, None, *request).any()
