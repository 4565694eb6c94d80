"""torch's small calls replay as the replay op's kernels, with torch's bits in every dtype."""

import pytest
import torch
import torch.nn.functional as F
from replays import assert_bits, captured, program_of
from support import native_only

uses_native_kernels = native_only("replay")
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def numbers(dtype):
    values = torch.randn(3, 203) * 4
    values[0, :4] = torch.tensor([0.3, -0.0, 2, -7])
    if dtype.is_floating_point:
        values[1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return values.to(dtype)


def ways_of(work, *dtypes):
    inputs = [numbers(dtype) for dtype in dtypes]
    replay, results, graph = captured(lambda: work(*inputs))
    for tensor in inputs:
        tensor.copy_(numbers(tensor.dtype))
    replay()
    assert_bits(results, work(*inputs))
    return set(program_of(graph).ways)


def of_any_numbers(x, y):
    is_less = x < y
    return [
        *(x + y, x - y[:1], x * y[:, :1], -x, x**2, x + 3, 2 - x, x * 0.3, x - 0.3, x / 0.7),
        *(is_less, x >= y, x > 0.3, x <= 2, x == 0.3, x != -7, x.bool(), x.float(), x.half()),
        *(x.clamp(-2, 3), x.clamp(max=1), x.clamp_min(0), x.relu(), x.clone().clamp_(min=1)),
        *(torch.where(is_less, x, x[0]), x.masked_fill(~is_less & (y > 0), 5), x * is_less),
        *(torch.cat([x, y], 1), F.pad(x, (2, 1, 1, 0), value=4), x.new_full((2,), 3).add_(1)),
        x.clone().index_copy_(0, torch.tensor([2, 0]), x[:2]),
    ]


@pytest.mark.parametrize(
    "dtypes",
    [*((dtype, dtype) for dtype in (*FLOATS, torch.int64, torch.int32)), FLOATS[1::-1], FLOATS[1:]],
    ids=str,
)
def test_arithmetic_comparisons_casts_and_choices(dtypes):
    assert ways_of(of_any_numbers, *dtypes) == {"kernel"}


def test_floats():
    def work(x):
        return x.rsqrt(), x**-0.5, x**3, x.reciprocal(), x.floor(), x.clamp(-0.3, 0.3) / x

    assert ways_of(work, torch.float32) == {"kernel"}


def test_positions():
    def work(x):
        rounded = torch.div(x, 3, rounding_mode="floor")
        return x % 5, x // 4, rounded, x & 6, x | 1, torch.minimum(x, -x), (x > 0).logical_not()

    assert ways_of(work, torch.int64) == {"kernel"}


def test_what_the_kernel_would_round_otherwise_goes_to_torch():
    def work(x, count, wide):
        return x * count, x * wide[0, 5], x.rsqrt(), wide[2].long(), torch.maximum(x, x[1])

    assert ways_of(work, torch.bfloat16, torch.int64, torch.float32) == {"dispatcher"}


def test_scalar_arguments_need_no_python():
    def work(x):
        chosen = x[2:].topk(2).indices
        scores = torch.baddbmm(x[2:, None, :1], x[2:, :, None], x[2:, None], beta=0.3, alpha=2)
        return torch.zeros_like(x[2:]).scatter_(1, chosen, 1), scores

    assert ways_of(work, torch.float32) == {"kernel", "dispatcher"}
