"""The float product gives a row the same bits in any batch, on any number of threads."""

import pytest
import torch
from support import native_only

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.ops.float_linear.operators import float_linear

uses_native_kernels = native_only("float_linear")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("width", "transposed"), [(1502, False), (37, False), (203, True)])
def test_a_row_does_not_depend_on_its_batch(dtype, width, transposed, set_threads):
    x, weight = torch.randn(150, width, dtype=dtype), torch.randn(531, width, dtype=dtype)
    weight, bias = weight.T.contiguous().T if transposed else weight, torch.randn(531, dtype=dtype)
    set_threads(5)
    whole = float_linear(x, weight, bias, None)
    assert float_linear(x[:1], weight, bias, None).equal(whole[:1])
    set_threads(1)
    for count in (1, 2, 3, 5, 7, 13, 40):
        assert float_linear(x[9 : 9 + count], weight, bias, None).equal(whole[9 : 9 + count])


def test_an_expert_gives_the_bits_of_its_matrix():
    x, stack = torch.randn(170, 70), torch.randn(4, 33, 70)
    y = float_linear(x, stack, None, torch.tensor([1, 1, 160, 168], dtype=torch.int32))
    parts = zip(x[:168].split([1, 0, 159, 8]), stack, strict=True)
    assert y[:168].equal(torch.cat([float_linear(*part, None, None) for part in parts]))
    assert not y[168:].any()


@pytest.mark.parametrize(
    ("weight", "bias", "ends", "cause"),
    [
        ((4, 7), None, None, "weight must have shape"),
        ((2, 4, 8), None, None, "weight must have 2 dimensions"),
        ((4, 8), (5,), None, "bias must have shape"),
        ((2, 4, 8), None, [1, 2, 3], "ends must have shape"),
    ],
)
def test_wrong_shapes(weight, bias, ends, cause):
    ends = ends and torch.tensor(ends, dtype=torch.int32)
    with pytest.raises(ValueError, match=cause):
        float_linear(torch.ones(3, 8), torch.ones(weight), bias and torch.ones(bias), ends)
