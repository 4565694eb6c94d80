"""Pages give a query the bits that an unbroken cache does, in a call and in a graph."""

import pytest
import torch
from replays import assert_bits, captured, program_of, steps_of
from support import allocated_bytes, native_only

import opdeck
from opdeck.op_builder import samples_of
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops import PagedAttentionBuilder, pack_weight, paged_attention, write_pages
from opdeck.ops.attention import operators as unpaged
from opdeck.ops.attention import reference as unpaged_reference
from opdeck.ops.attention.functions import store_heads
from opdeck.ops.paged_attention import operators

uses_native_kernels = native_only("attention", "paged_attention", "replay")
F32, BF16, F16, INT8 = torch.float32, torch.bfloat16, torch.float16, torch.int8


def in_pages(key, value, page_size, counts):
    """The first `counts[b]` tokens of each sequence, among NaN, and a view of a wider table."""
    batch, columns = len(counts), -(-max(counts) // page_size)
    keys, values = (
        part.new_full((batch * columns, part.shape[1], page_size, part.shape[3]), filler)
        for part, filler in ((p, torch.nan if p.is_floating_point() else 255) for p in (key, value))
    )
    table = torch.full((batch, 4096), -1)[:, ::2]
    for b, own in enumerate(torch.randperm(batch * columns).view(batch, columns)):
        tokens = torch.arange(counts[b])
        table[b, tokens // page_size] = pages = own[tokens // page_size]
        slots = pages * page_size + tokens % page_size
        write_pages(keys, values, key[b, None, :, tokens], value[b, None, :, tokens], slots[None])
    return keys, values, table


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F32, INT8), (BF16, INT8)],
)
@pytest.mark.parametrize(("length", "group"), [(1, 3), (1, 8), (70, 3)])
@pytest.mark.parametrize(("page_size", "window"), [(64, 0), (64, 90), (4, 0), (7, 21), (100, 0)])
def test_the_bits_of_an_unbroken_cache(dtype, stored, length, group, page_size, window):
    torch.manual_seed(page_size)
    counts, (size, value_size) = [70, 333, 128], (71, 136) if window else (64, 64)
    query = torch.randn(3, length, 2 * group, size, dtype=dtype).transpose(1, 2)
    key, value = (store_heads(torch.randn(3, 2, 333, n), stored) for n in (size, value_size))
    cap, sinks = (5.0, torch.randn(2 * group)) if window else (0.0, None)
    ends = torch.tensor(counts)[:, None] - torch.arange(length).flip(0)
    starts = ends - window if window else torch.zeros_like(ends)
    cache = in_pages(key, value, page_size, counts)
    actual = paged_attention(query, *cache, starts, ends, scale=0.2, softcap=cap, sinks=sinks)
    for b, count in enumerate(counts):
        own = (query[b, None], key[b, None, :, :count], value[b, None, :, :count])
        args = (*own, None, None, 0.2, True, window, cap)
        if stored is not dtype:
            expected = unpaged.narrow_attention(*args, sinks)
        elif sinks is not None:
            expected = unpaged.attention_with_sinks(*args, sinks)
        else:
            expected = unpaged.attention(*args)
        assert torch.equal(actual[b, None], expected)


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


class Step:
    """One token for each of three sequences, whose lengths may change."""

    def __init__(self, pages=40):
        self.keys, self.values = torch.randn(2, pages, 2, 16, 32).unbind()
        self.query, self.new = torch.randn(3, 4, 1, 32), torch.randn(2, 3, 2, 1, 32)
        self.table = torch.full((3, 2048), -1)
        self.starts, self.ends, self.slots = torch.zeros(3, 3, 1, dtype=torch.int64).unbind()
        self.advance(1, 1, 1)

    def advance(self, *counts):
        self.table[:, :13] = torch.randperm(39).view(3, 13)
        self.ends[:, 0] = torch.tensor(counts)
        last = (self.ends - 1).clamp(min=0)
        self.slots.copy_(self.table.gather(1, last // 16) * 16 + last % 16)
        self.new.normal_()

    def __call__(self):
        write_pages(self.keys, self.values, *self.new, self.slots)
        cache = (self.keys, self.values, self.table)
        return paged_attention(self.query, *cache, self.starts, self.ends)


def test_a_graph_follows_new_lengths_and_tables(four_threads):
    step = Step()
    replay, result, graph = captured(step)
    assert program_of(graph).ways == ["kernel"] * 2
    for counts in ((200, 3, 77), (0, 208, 16), (17, 17, 17)):
        step.advance(*counts)
        replay()
        keys, values = step.keys.clone(), step.values.clone()
        assert_bits((result, keys, values), (step(), step.keys, step.values))
        assert result.any(2).flatten().tolist() == [count > 0 for count in counts]


@pytest.mark.parametrize("way", ["call", "graph", "reference"])
@pytest.mark.parametrize(
    ("name", "index", "limit"),
    [
        ("slots", 640, "640 slots"),
        ("slots", -1, "640 slots"),
        ("table", 40, "40 pages"),
        ("table", -1, "40 pages"),
        ("ends", 2**63 - 1, "32768 tokens"),
        ("ends", 32769, "32768 tokens"),
    ],
)
def test_an_index_out_of_range(way, name, index, limit):
    step = Step()

    def on_reference():
        operators.write_pages_.on_reference(step.keys, step.values, *step.new, step.slots)
        cache = (step.keys, step.values, step.table, step.starts, step.ends)
        operators.paged_attention.on_reference(step.query, *cache, 1.0, 0.0, None)

    work = captured(step)[0] if way == "graph" else step if way == "call" else on_reference
    step.advance(5, 40, 9)
    getattr(step, name)[2, 0] = index
    before = step.keys.clone()
    with pytest.raises(IndexError, match=f"{index - (name == 'ends')} is out of range for {limit}"):
        work()
    assert torch.equal(step.keys, before) == (name == "slots")


def test_expanded_pages_are_not_written():
    step = Step()
    args = (step.keys, step.values[:1].expand_as(step.values), *step.new, step.slots)
    for write in (write_pages, operators.write_pages_.on_reference):
        with pytest.raises(ArgumentError, match="values is expanded"):
            write(*args)


@pytest.mark.parametrize("write", [write_pages, operators.write_pages_.on_reference])
def test_a_page_is_copied_within_its_pool(write):
    keys, values = pool = torch.randn(2, 4, 2, 4, 8)
    expected = pool[:, [0, 1, 1, 3]]
    write(keys, values, keys[1:2], values[1:2], torch.arange(8, 12)[None])
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("write", [write_pages, operators.write_pages_.on_reference])
def test_tokens_move_onto_slots_that_they_come_from(write):
    keys, values = pool = torch.randn(2, 1, 2, 4, 8)
    expected = pool.flip(0)[..., [0, 0, 1, 2], :]
    write(keys, values, values[:, :, :3], keys[:, :, :3], torch.arange(1, 4)[None])
    assert torch.equal(pool[..., 1:, :], expected[..., 1:, :])


def test_more_tokens_than_any_memory_holds():
    query, zero = torch.ones(1, 1, 1, 1), torch.zeros(1, 1, dtype=torch.int64)
    cache = query.expand(1, 1, 2**62, 1)
    with pytest.raises(RuntimeError, match="not enough memory"):
        paged_attention(query, cache, cache, zero, zero, zero + 2**62)
    with pytest.raises(RuntimeError, match="not enough memory"):
        unpaged.decode_attention(query, cache, cache, None, 1.0)


def test_a_capture_copies_no_pages_and_leaves_them_as_they_were():
    step, cpu = Step(pages=1000), opdeck.get_accelerator()
    step()
    step.new.normal_()
    before = step.keys.clone(), step.values.clone()

    def capture():
        with cpu.capture_to_graph(cpu.create_graph()):
            step()
            step.new.add_(1)
            step()

    assert allocated_bytes(capture) < step.keys.nbytes // 20
    assert_bits((step.keys, step.values), before)


def test_projections_are_joined_and_rotations_fused_for_a_batch():
    step, x, cos, sin = Step(), torch.randn(3, 1, 64), *torch.randn(2, 3, 1, 1, 32)
    weights = [pack_weight(torch.randn(width, 64)) for width in (128, 64, 64)]
    step.advance(30, 2, 100)

    def work():
        query, key, value = (w.linear(x).unflatten(2, (-1, 32)).transpose(1, 2) for w in weights)
        query, key = (
            h * cos + torch.cat([-h[..., 16:], h[..., :16]], -1) * sin for h in (query, key)
        )
        write_pages(step.keys, step.values, key, value, step.slots)
        return paged_attention(query, step.keys, step.values, step.table, step.starts, step.ends)

    replay, result, graph = captured(work)
    expected = {"quantized_linears": 1, "rotate_pairs": 2, "write_pages_": 1, "paged_attention": 1}
    assert steps_of(graph) == expected
    x.normal_()
    replay()
    assert_bits(result, work())


def test_the_reference_in_pieces(monkeypatch):
    args = next(samples_of(PagedAttentionBuilder(), quick=True)).args
    wide = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
    whole = operators.paged_attention(*wide)
    monkeypatch.setattr(unpaged_reference, "MAX_SCORES", 2000)
    torch.testing.assert_close(operators.paged_attention(*wide), whole)


def test_a_write_follows_autograds_rules():
    keys, values = torch.zeros(2, 1, 2, 4), torch.zeros(2, 1, 2, 4)
    new, slots = torch.ones(1, 1, 1, 4), torch.tensor([[3]])
    loss = (values * torch.ones(4, requires_grad=True)).sum()
    write_pages(keys, values, new, new, slots)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    write_pages(keys, values, new.requires_grad_(), new, slots)
    (keys + 2 * values).sum().backward()
    assert new.grad.flatten().tolist() == [3.0] * 4
