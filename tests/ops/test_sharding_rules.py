"""The norm's and the quantizer's DTensor rules, on real processes over gloo."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parallel import rank_checks
from support import run_python
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import opdeck
from opdeck import ops
from opdeck.op_builder import create_op_builder
from opdeck.op_builder.sharding import row_wise, sharding_rule

checks = rank_checks.RankChecks(__name__)
R = Replicate()


def run_checks(labels):
    return rank_checks.run(checks, labels)


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, 2) if dist.get_world_size() == 4 else (2,))


def place(tensor, placements=None, requires_grad=False):
    placements = placements or [R] * mesh().ndim
    local = distribute_tensor(tensor.detach().clone(), mesh(), placements, src_data_rank=None)
    return local.requires_grad_(requires_grad)


def row_layouts():
    if mesh().ndim == 1:
        return [(Shard(0),), (Shard(1),), (R,)]
    return [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (R, Shard(0))]


def last_layouts(last=2):
    if mesh().ndim == 1:
        return [(Shard(last),)]
    return [(Shard(0), Shard(last)), (Shard(last), Shard(last))]


def stock_layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def stock_rms_norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def fused(norm):
    return lambda x, residual, *rest: (norm(x + residual, *rest), x + residual)


# Ours, torch's, the number of inputs and the number of parameters.
NORMS = {
    "layer_norm": (ops.layer_norm, stock_layer_norm, 1, 2),
    "rms_norm": (ops.rms_norm, stock_rms_norm, 1, 1),
    "add_layer_norm": (ops.add_layer_norm, fused(stock_layer_norm), 2, 2),
    "add_rms_norm": (ops.add_rms_norm, fused(stock_rms_norm), 2, 1),
}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def compare(norm, shape, layout, trained=None, dtype=torch.float32):
    """Checks values and gradients; returns the outputs, the gradients and the collectives run."""
    ours, stock, inputs, parameters = norm
    whole = [torch.randn(s, dtype=dtype) for s in [shape] * inputs + [shape[-1:]] * parameters]
    trained = trained or [True] * len(whole)
    layouts = [layout] * inputs + [None] * parameters
    sharded = [place(*arguments) for arguments in zip(whole, layouts, trained, strict=True)]
    exact = [t.double().requires_grad_(flag) for t, flag in zip(whole, trained, strict=True)]
    expected = as_tuple(stock(*exact))
    weights = [torch.randn(shape, dtype=dtype) for _ in expected]
    with CommDebugMode() as collectives:
        outputs = as_tuple(ours(*sharded))
        live = [(y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
        if live:
            torch.autograd.backward([y for y, _ in live], [place(w, y.placements) for y, w in live])
    if any(trained):
        sum((y * w).sum() for y, w in zip(expected, weights, strict=True)).backward()
    for actual, value in zip(outputs, expected, strict=True):
        assert_close(actual.full_tensor(), value.to(dtype))
    for actual, value in zip(sharded, exact, strict=True):
        assert (actual.grad is None) == (value.grad is None)
        if value.grad is not None:
            assert_close(actual.grad.full_tensor(), value.grad.to(dtype))
    return outputs, [tensor.grad for tensor in sharded], collectives.get_total_counts()


@checks.on(2, 4, each=NORMS)
def rows_stay_sharded_with_no_collective(norm):
    # Even shards, uneven ones, and some that are empty.
    for shape, layout in itertools.product([(4, 6, 8), (3, 5, 19), (1, 1, 8)], row_layouts()):
        outputs, grads, collectives = compare(norm, shape, layout)
        assert collectives == 0
        inputs = norm[2]
        assert {tensor.placements for tensor in [*outputs, *grads[:inputs]]} == {layout}
        summed = tuple(R if placement == R else Partial() for placement in layout)
        assert {grad.placements for grad in grads[inputs:]} == {summed}
    assert create_op_builder("norm").kernel().name == "cpp"


@checks.on(2, 4, each=NORMS)
def every_mix_of_frozen_arguments(norm):
    for trained in itertools.product([False, True], repeat=norm[2] + norm[3]):
        assert compare(norm, (4, 6, 8), row_layouts()[0], trained)[2] == 0


@checks.on(2, 4, each=NORMS)
def a_sharded_last_dimension_is_redistributed(norm):
    for layout in last_layouts():
        assert compare(norm, (3, 5, 19), layout)[2] > 0


@checks.on(2, each=NORMS)
def float64(norm):
    compare(norm, (3, 5, 19), (Shard(1),), dtype=torch.float64)


@checks.on(2, 4)
def statistics_keep_the_leading_shape():
    x = torch.randn(3, 5, 8)
    for layout in row_layouts():
        _, mean, rstd = torch.ops.opdeck.norm_forward(place(x, layout), None, None, 0.0, False)
        assert mean.placements == rstd.placements == layout
        assert_close(mean.full_tensor(), x.mean(-1))
        assert_close(rstd.full_tensor(), 1 / x.std(-1, correction=0))


@checks.on(2)
def arguments_in_other_layouts():
    x, other, vector = torch.randn(4, 6, 8), torch.randn(4, 6, 8), torch.randn(8)
    rows, split = place(x, [Shard(0)]), place(vector, [Shard(0)])
    # These two calls differ only in which optional tensor is absent.
    assert_close(ops.layer_norm(rows, split).full_tensor(), stock_layer_norm(x, vector))
    assert_close(ops.layer_norm(rows, None, split).full_tensor(), stock_layer_norm(x) + vector)
    y, _ = ops.add_layer_norm(rows, place(other, [Shard(1)]))
    assert_close(y.full_tensor(), stock_layer_norm(x + other))
    halves = DTensor.from_local([x, other][dist.get_rank()], mesh(), [Partial()])
    assert_close(ops.rms_norm(halves).full_tensor(), stock_rms_norm(x + other))
    assert_close(ops.layer_norm(split).full_tensor(), stock_layer_norm(vector))


@checks.on(2)
def compiled():
    def both(norm, add_norm, x, residual, weight, bias):
        y, total = add_norm(x, residual, weight)
        return norm(y * 2, weight, bias) + total

    ours = functools.partial(both, ops.layer_norm, ops.add_rms_norm)
    stock = functools.partial(both, stock_layer_norm, fused(stock_rms_norm))
    graph = torch.compile(ours, fullgraph=True, backend="aot_eager")
    whole = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 8)] * 2 + [(8,)] * 2]
    stock(*whole).pow(3).sum().backward()
    for layout in [Shard(1), Shard(2)]:
        sharded = [place(t, [layout if t.dim() > 1 else R], True) for t in whole]
        y = graph(*sharded)
        assert y.placements == ((R,) if layout == Shard(2) else (layout,))
        assert_close(y.full_tensor(), stock(*whole))
        y.full_tensor().pow(3).sum().backward()
        for actual, expected in zip(sharded, whole, strict=True):
            assert_close(actual.grad.full_tensor(), expected.grad, rtol=1e-4, atol=1e-4)


def stock_and_our_block():
    def block(layers):
        linears = nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)
        return nn.Sequential(layers.LayerNorm(8), *linears, layers.RMSNorm(8))

    stock, ours = block(nn), block(opdeck.nn)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(copy.deepcopy(stock.state_dict()))
    return stock, ours


def assert_same_gradients(ours, stock):
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(actual.grad.full_tensor(), expected.grad, rtol=1e-4, atol=1e-4)


@checks.on(2)
def under_sequence_parallel():
    from torch.distributed.tensor import parallel

    stock, ours = stock_and_our_block()
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "3": parallel.RowwiseParallel(output_layouts=Shard(1)),
        "4": parallel.SequenceParallel(),
    }
    parallel.parallelize_module(ours, mesh(), plan)
    x = torch.randn(2, 6, 8)
    y, expected = ours(x.chunk(2, dim=1)[dist.get_rank()]), stock(x)
    assert y.placements == (Shard(1),)
    assert_close(y.full_tensor(), expected)
    y.full_tensor().sin().sum().backward()
    expected.sin().sum().backward()
    assert_same_gradients(ours, stock)


@checks.on(2, 4)
def under_fsdp2():
    from torch.distributed.fsdp import fully_shard

    stock, ours = stock_and_our_block()
    named = init_device_mesh("cpu", mesh().shape, mesh_dim_names=("copy", "shard")[-mesh().ndim :])
    for module in (ours[0], ours):
        fully_shard(module, mesh=named)
    x = torch.randn(dist.get_world_size(), 3, 8)
    ours(x[dist.get_rank()]).sin().sum().backward()
    (stock(x).sin().sum() / len(x)).backward()
    assert_same_gradients(ours, stock)


def quantize_everything(x, layout, **options):
    """Checks the three functions against whole tensors; returns the collectives that each ran."""
    sharded, counts = place(x, layout), []
    expected = ops.quantize(x, **options)
    with CommDebugMode() as collectives:
        rounded = ops.fake_quantize(sharded, **options)
        counts.append(collectives.get_total_counts())
        q = ops.quantize(sharded, **options)
        restored = ops.dequantize(q)
        counts.append(collectives.get_total_counts() - counts[0])
    assert ops.fake_quantize_(sharded, **options).placements == layout
    assert torch.equal(q.data.full_tensor(), expected.data)
    assert torch.equal(q.scale.full_tensor(), expected.scale)
    for values in (rounded, restored, sharded):
        assert torch.equal(values.full_tensor(), ops.dequantize(expected))
    assert counts[1] or restored.placements == layout
    return counts


@checks.on(2, 4, each=[2, 4, 8])
def quantizer_runs_locally_where_no_group_crosses_a_shard(bits):
    for layout, symmetric in zip(row_layouts(), [True, False, True], strict=True):
        x = torch.randn(3, 5, 19)
        assert quantize_everything(x, layout, bits=bits, symmetric=symmetric) == [0, 0]
    for layout, width in itertools.product(last_layouts(), [64, 63]):
        options = {"bits": bits, "group_size": 8, "symmetric": width == 64}
        assert quantize_everything(torch.randn(3, 5, width), layout, **options) == [0, 0]


@checks.on(2, 4)
def quantizer_gathers_groups_and_bytes_that_cross_shards():
    for layout in last_layouts():
        assert all(quantize_everything(torch.randn(2, 2, 48), layout, group_size=None))
        assert all(quantize_everything(torch.randn(2, 2, 48), layout, group_size=16))
        # Whole groups, but a byte would hold codes from two ranks.
        fake, packed = quantize_everything(torch.randn(2, 2, 12), layout, bits=2, group_size=3)
        assert not fake and packed


@checks.on(2)
def quantizer_on_every_small_shape():
    for width, size, bits in itertools.product([1, 2, 7, 8, 13, 16], [1, 2, 4, 7], [2, 8]):
        quantize_everything(torch.randn(width), (Shard(0),), bits=bits, group_size=size)


@checks.on(2)
def fake_quantize_passes_gradients_through():
    x, grad = place(torch.randn(4, 16), [Shard(1)], True), torch.randn(4, 16)
    for group_size in (8, None):
        (found,) = torch.autograd.grad(ops.fake_quantize(x, 4, group_size), x, place(grad))
        assert torch.equal(found.full_tensor(), grad)


@checks.on(2)
def stochastic_rounding_agrees_on_copies_and_differs_on_shards():
    x = torch.randn(1, 256).expand(2, 256)
    step = x.abs().max() / 7

    def rounded_on_each_rank(layout):
        y = ops.fake_quantize(place(x, [layout]), 4, stochastic=True)
        assert (y.full_tensor() - x).abs().max() <= step
        return DTensor.from_local(y.to_local(), mesh(), [Shard(0)]).full_tensor().chunk(2)

    assert not torch.equal(*rounded_on_each_rank(Shard(0)))
    torch.manual_seed(dist.get_rank())
    assert torch.equal(*rounded_on_each_rank(R))
    assert torch.equal(*rounded_on_each_rank(Shard(1)))  # gathered, since a group is a row


test_on_ranks = checks.as_test()


def test_rules_wait_for_dtensor():
    run_python("""
        import sys, opdeck.ops
        assert "torch.distributed.tensor" not in sys.modules
        import torch.distributed.tensor
        known = torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator
        for operator in (torch.ops.opdeck.norm, torch.ops.opdeck.quantize):
            assert operator.default in known.op_strategy_funcs
    """)


def test_a_wrong_declaration_is_refused():
    with pytest.raises(ValueError, match="no argument 'input'"):
        row_wise(torch.ops.opdeck.norm.default, "input")
    with pytest.raises(TypeError, match="overload"):
        sharding_rule(torch.ops.opdeck.norm)(list)
    with pytest.raises(TypeError, match="write into none"):
        sharding_rule(torch.ops.opdeck.fake_quantize_.default)(list)
