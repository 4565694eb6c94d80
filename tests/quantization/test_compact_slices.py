"""Slices, joins and stacks of compact weights keep every value, and widen only as they must."""

import pytest
import torch
from compact_forms import (
    IQ4_NL,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
    ZEROS,
    assert_same,
    compact_weight,
    form_of,
)
from hypothesis import assume, given
from hypothesis import strategies as st

from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.parallel.shards.spec import join, take_shard
from opdeck.quantization.packings.conversion import find_units

forms = st.tuples(
    st.sampled_from(list(SCHEMES)),
    st.sampled_from(compact.BITS),
    st.sampled_from([16, 32, 64, 96, 256, 600]),
).filter(lambda form: not compact.obstacle(Layout(1, 600, *form[1:]), SCHEMES[form[0]]))
edges = st.one_of(st.integers(0, 600), st.sampled_from([0, 16, 48, 64, 96, 256, 288, 512, 600]))


@given(form=forms, rows=st.tuples(*[st.integers(0, 40)] * 2), columns=st.tuples(edges, edges))
def test_any_slice_has_the_same_values(form, rows, columns):
    rows, columns = slice(*sorted(rows)), slice(*sorted(columns))
    assume(rows.start < rows.stop and columns.start < columns.stop)
    weight = compact_weight(*form)
    piece = weight[rows, columns]
    assert torch.equal(piece.dequantize(), weight.dequantize()[rows, columns])
    assert form_of(weight[rows]) == form
    if columns.start % 16 == 0:
        assert (
            piece.bits == weight.bits and SCHEMES[piece.packing].levels is SCHEMES[form[0]].levels
        )


@given(
    first=forms, second=forms, dim=st.sampled_from([0, 1]), width=st.sampled_from([48, 256, 288])
)
def test_any_join_has_the_same_values(first, second, dim, width):
    assume(
        not any(
            compact.obstacle(Layout(1, width, b, min(g, width)), SCHEMES[p])
            for p, b, g in (first, second)
        )
    )
    pieces = [compact_weight(*form, (20, width), seed) for seed, form in enumerate((first, second))]
    values = [piece.dequantize() for piece in pieces]
    assert torch.equal(torch.cat(pieces, dim) + 0, torch.cat(values, dim))
    assert torch.equal(torch.stack(pieces) + 0, torch.stack(values))


@pytest.mark.parametrize("form", [Q4_0, Q4_K, Q6_K, MXFP4, ZEROS])
def test_whole_tiles_and_spans_are_copied_as_bytes(form, monkeypatch):
    weight, stack = compact_weight(*form), compact_weight(*form, (3, 40, 600))
    values = stack.dequantize()
    monkeypatch.setattr(compact, "_from_lines", None)
    assert_same(torch.cat(weight.split([16, 16, 8])), weight)
    assert_same(torch.cat(weight.split(256, 1), 1), weight)
    assert_same(torch.cat(stack.split(32, 1), 1), stack)
    piece = stack[1:, 16:32, 256:544]
    assert piece.packed.untyped_storage().nbytes() == piece.nbytes
    monkeypatch.undo()
    assert form_of(piece) == form and torch.equal(piece.dequantize(), values[1:, 16:32, 256:544])


@pytest.mark.parametrize(
    ("form", "columns", "expected"),
    [
        (Q4_K, slice(288, 512), Q4_K),
        (Q4_K, slice(272, 512), ("offsets, multiples", 4, 16)),
        (Q4_K, slice(128, 512), ("offsets, float32", 4, 32)),
        (Q6_K, slice(16, 600), ("signed, float32", 6, 16)),
        (("signed, multiples", 4, 256), slice(256, 352), ("signed, multiples", 4, 32)),
        (MXFP4, slice(96, 590), MXFP4),
    ],
)
def test_a_slice_of_columns_widens_only_its_scales(form, columns, expected):
    weight = compact_weight(*form)
    assert form_of(weight[:, columns]) == expected
    assert torch.equal(weight[:, columns].dequantize(), weight.dequantize()[:, columns])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (Q4_K, Q5_K, Q5_K),
        (Q4_K, Q6_K, ("offsets, multiples", 6, 16)),
        (ZEROS, Q6_K, ("zero points, multiples", 6, 16)),
        (Q4_0, Q8_0, Q8_0),
        (Q4_0, IQ4_NL, Q8_0),  # of one shape
        (Q4_0, MXFP4, ("signed, float16", 5, 32)),
        (Q4_0, Q4_K, ("offsets, float32", 4, 32)),
    ],
)
def test_two_schemes_join_in_the_smallest_that_holds_both(first, second, expected):
    for shape in ((20, 512), (2, 20, 512)):
        pieces = [compact_weight(*form, shape) for form in (first, second)]
        for dim in (0, 1):
            joined = torch.cat(pieces, dim)
            assert form_of(joined) == expected
            assert torch.equal(
                joined.dequantize(), torch.cat([p.dequantize() for p in pieces], dim)
            )


def test_tiles_join_a_compact_weight():
    tiles = QuantizedWeight.from_float(torch.randn(8, 600))
    joined = torch.cat([tiles, weight := compact_weight(*Q6_K)])
    assert form_of(joined) == ("signed, float32", 8, 16)
    assert torch.equal(joined.dequantize(), torch.cat([tiles.dequantize(), weight.dequantize()]))


@pytest.mark.parametrize("form", [Q4_K, Q6_K, ZEROS, IQ4_NL])
@pytest.mark.parametrize("dim", [0, 1])
def test_gathered_shards_have_the_values_and_the_size_of_the_whole(form, dim):
    weight = compact_weight(*form, (600, 600))
    shares = (((0, 96),), ((96, 416),), ((416, 600),))
    whole = join([take_shard(weight, dim, ranges) for ranges in shares], dim, shares)
    assert form_of(whole) == form and torch.equal(whole.dequantize(), weight.dequantize())


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_units_are_found_for_any_multiples(groups):
    finite = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    units = torch.cat([finite, -finite])[:, None]
    factors = torch.randint(1, 9, units.shape)  # which all of a span's multiples have
    scales = units * (torch.randint(-128, 128, (len(units), groups)) / factors).trunc() * factors
    found = find_units(scales[..., None], Layout(len(units), 32 * groups, 4, 32))
    multiples = (scales / found[:, 0]).nan_to_num()
    assert torch.equal(multiples.to(torch.int8) * found[:, 0].float(), scales)
    assert find_units(torch.rand(4, groups, 1), Layout(4, 32 * groups, 4, 32)) is None
