"""`QuantizedWeight` as a tensor, and in the modules that hold it."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import allocated_bytes, native_only, run_python
from torch import nn
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.ops import dequantize, fake_quantize, quantize
from opdeck.quantization.weight import repacked
from opdeck.testing import run_on_ranks

uses_native_kernels = native_only("linear", "quantizer")
each_width = pytest.mark.parametrize("bits", [8, 4])


def weight_of(bits, *shape, group_size=32):
    return QuantizedWeight.from_float(torch.randn(shape or (40, 96)), bits, group_size)


def layer_of(bits):
    return QuantizedLinear.from_float(nn.Linear(96, 40), bits, 32)


def assert_quantized(weight, values):
    assert type(weight) is QuantizedWeight and weight.packing != "float"
    assert torch.equal(weight.dequantize(), values)


@each_width
def test_it_knows_its_shape_and_scheme(bits):
    weight = weight_of(bits, 64, 128)
    assert (weight.shape, weight.dtype) == ((64, 128), torch.float32)
    assert (weight.bits, weight.group_size, weight.symmetric) == (bits, 32, bits == 8)
    assert weight.nbytes == weight.numel() * weight.element_size() == 64 * 4 * (4 + 4 * bits)
    assert torch.equal(weight * 2, weight.dequantize() * 2)
    assert weight[3].tolist() == weight.dequantize()[3].tolist()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_every_scheme_of_the_quantizer(bits, symmetric):
    q = quantize(torch.randn(20, 70), bits, 32, symmetric=symmetric)
    weight, x = QuantizedWeight.from_quantized(q), torch.randn(3, 70, requires_grad=True)
    assert_quantized(weight, dequantize(q))
    assert (weight.bits, weight.symmetric) == (bits, symmetric)
    y = weight.linear(x)
    assert_close(y, F.linear(fake_quantize(x, 8, 32), dequantize(q)))
    assert_close(torch.autograd.grad(y.sum(), x)[0], dequantize(q).sum(0).expand(3, -1))
    layer, other = QuantizedLinear(70, 20), QuantizedLinear(70, 20)
    layer.weight = nn.Parameter(weight)
    other.weight = nn.Parameter(
        QuantizedWeight.from_quantized(quantize(torch.ones(20, 70), bits, 32, symmetric=symmetric))
    )
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), y)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_width
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "journey",
    [
        copy.deepcopy,
        torch.clone,
        torch.Tensor.detach,
        nn.Parameter,
        lambda w: pickle.loads(pickle.dumps(w)),
        saved_and_loaded,
        lambda w: w.to(torch.bfloat16).to("cpu", torch.float32),
        lambda w: torch.cat(w.chunk(3)),
    ],
)
def test_it_survives(bits, inference, journey):
    weight = weight_of(bits)
    with torch.inference_mode(inference):
        assert_quantized(journey(weight), weight.dequantize())


def test_a_copy_shares_nothing():
    weight = weight_of(8)
    values = weight.dequantize()
    for twin in (copy.deepcopy(weight), weight.clone(), weight.half()):
        twin.copy_(weight_of(8))
    assert_quantized(weight, values)


@given(
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([None, 32, 48, 64]),
    dim=st.integers(-2, 1),
    ends=st.tuples(st.integers(0, 200), st.integers(0, 200)),
)
def test_any_slice_has_the_same_values(bits, group_size, dim, ends):
    weight = weight_of(bits, 50, 200, group_size=group_size)
    key = (slice(None),) * (dim % 2) + (slice(*ends),)
    assert torch.equal(weight[key] + 0, weight.dequantize()[key])


@each_width
@pytest.mark.parametrize("group_size", [64, 160])
def test_ranks_slices_stay_quantized_and_add_up(bits, group_size):
    weight, x = weight_of(bits, 50, 160, group_size=group_size), torch.randn(3, 160)
    by_rows, by_columns = weight.split([7, 43]), weight.split([96, 64], 1)  # 96 is inside a group
    for piece, values in zip(by_columns, weight.dequantize().split([96, 64], 1), strict=True):
        assert_quantized(piece, values)
    assert_close(torch.cat([piece.linear(x) for piece in by_rows], 1), weight.linear(x))
    parts = zip(by_columns, x.split([96, 64], 1), strict=True)
    assert_close(sum(piece.linear(part) for piece, part in parts), weight.linear(x))


WRITES = {
    "data =": lambda layer, new: setattr(layer.weight, "data", new),
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
}


@each_width
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_whole_new_values_take_effect(bits, write):
    layer, x, values = layer_of(bits), torch.randn(2, 96), torch.randn(40, 96)
    write(layer, torch.zeros(40, 96))
    assert torch.equal(layer(x), layer.bias.expand(2, -1))
    expected = QuantizedWeight.from_float(values, bits, 32).dequantize()
    write(layer, values)
    assert_quantized(layer.weight, expected)
    write(layer, expected)  # its own values, which rounding again could move
    assert_quantized(layer.weight, expected)
    write(layer, other := weight_of(bits))
    assert_quantized(layer.weight, other.dequantize())
    assert isinstance(layer.weight, nn.Parameter)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: layer.weight.__setitem__(0, 0),
        lambda layer: layer.weight.data[:16].zero_(),
        lambda layer: layer.weight[:16].copy_(torch.zeros(16, 96)),
        lambda layer: layer.weight[:, 32:].detach().copy_(torch.zeros(40, 64)),
        lambda layer: layer.weight.T[0].fill_(1),
        lambda layer: layer.weight.view(-1).mul_(2),
        lambda layer: layer.weight.chunk(2)[0].zero_(),
        lambda layer: layer.weight.numpy().fill(0),
        lambda layer: torch.add(layer.weight, 1, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: layer.weight.copy_(torch.full((40, 96), torch.nan)),
        lambda layer: setattr(layer.weight, "data", torch.zeros(3, 3)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(40, 96))),
    ],
)
def test_any_other_write_raises_and_changes_nothing(write, inference):
    layer = layer_of(8)
    values = layer.dequantize()
    with torch.inference_mode(inference), pytest.raises((RuntimeError, TypeError, ValueError)):
        write(layer)
    assert_quantized(layer.weight, values)


def test_a_clone_can_be_edited_like_any_tensor():
    weight = weight_of(4)
    edited, expected = weight.detach().clone(), weight.dequantize()
    for tensor in (edited, expected):
        tensor.mul_(1.001)[3] = 7
        tensor[:, 1].zero_()
    assert torch.equal(edited, expected) and not torch.equal(weight, expected)


def test_it_stays_frozen_and_a_model_counts_its_true_bytes(tiny):
    model = inject_model(tiny("llama"), quantize="int8").requires_grad_()
    model(torch.tensor([[3, 4]])).logits.sum().backward()
    assert [p.grad is None for p in model.parameters()] == [
        p.dim() == 2 for p in model.parameters()
    ]
    assert model.get_memory_footprint() < 0.32 * tiny("llama").get_memory_footprint()


def test_ties_survive_moves_and_an_empty_model_can_be_filled(tiny, logits):
    model = inject_model(tiny("llama"), quantize="int4")
    twin = copy.deepcopy(model).half().to("meta").float()
    assert twin.lm_head.weight is twin.model.embed_tokens.weight and twin.lm_head.weight.is_meta
    twin.to_empty(device="cpu").load_state_dict(model.state_dict())
    twin.model.rotary_emb = model.model.rotary_emb  # its buffers are not stored
    assert torch.equal(logits(twin), logits(model))
    layer = QuantizedLinear(96, 40, bits=4, device="meta")
    layer.load_state_dict((full := layer_of(4)).state_dict(), assign=True)
    assert_quantized(layer.weight, full.dequantize())


def test_a_float_layers_state_is_not_taken_for_a_quantized_ones():
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"packed".*Unexpected.*"weight"'):
        layer_of(8).load_state_dict(nn.Linear(96, 40).state_dict())


@each_width
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_modules_follow_their_weight(bits, backend):
    torch.compiler.reset()
    table, plain = nn.Embedding(40, 96), nn.Linear(40, 8)
    table.weight, plain.weight = (nn.Parameter(weight_of(bits, *s)) for s in ((40, 96), (8, 40)))
    model, ids = nn.Sequential(table, layer_of(bits), plain), torch.tensor([1, 39])
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_close(compiled(ids), model(ids))
    model[1].weight.data = torch.randn(40, 96)
    assert_close(compiled(ids), model(ids))
    model[1].half().float()
    assert_close(compiled(ids), model(ids))


def test_an_embedding_reads_only_its_rows():
    table, ids = nn.Embedding(1000, 64), torch.tensor([[3, 999]])
    table.weight = nn.Parameter(weight_of(8, 1000, 64))
    assert torch.equal(table(ids), table.weight.dequantize()[ids])
    assert allocated_bytes(lambda: table(ids)) == 2 * 64 * 4
    with pytest.raises(IndexError, match="index 1000 at position 1"):
        table(ids + 1)


class _RoundingExpertsInputs(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1]._base is not None:  # one matrix of a stack
            args = (fake_quantize(args[0], 8, 32), *args[1:])
        return func(*args, **kwargs or {})


@each_width
def test_mixtrals_experts_hold_it(tiny, logits, bits):
    model = tiny("mixtral", experts_implementation="eager")
    rounded = copy.deepcopy(model)
    for name, parameter in list(model.named_parameters()):
        if parameter.dim() == 3:
            weight = QuantizedWeight.from_float(parameter, bits, 32)
            assert_quantized(weight[1], weight.dequantize()[1])
            assert_quantized(weight[:, :, 32:], weight.dequantize()[:, :, 32:])
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(weight))
            rounded.get_parameter(name).data = weight.dequantize()
    with _RoundingExpertsInputs():
        expected = logits(rounded)
    assert_close(logits(model), expected)
    fresh = copy.deepcopy(model).bfloat16().float()
    fresh.load_state_dict(saved_and_loaded(dict(model.state_dict())))
    assert_close(logits(fresh), logits(model), atol=1e-3, rtol=0)  # rotary frequencies were rounded


def test_it_repacks_without_loss_between_devices():
    run_python(
        """
        import copy, io, torch, opdeck
        from opdeck.nn import QuantizedLinear, QuantizedWeight

        assert opdeck.get_accelerator().name == "sim"
        for bits, group_size in ((8, None), (8, 48), (4, 32), (4, 7)):
            linear, x = torch.nn.Linear(70, 37), torch.randn(3, 70)
            layer = QuantizedLinear.from_float(linear, bits, group_size)
            state, moved = copy.deepcopy(layer.state_dict()), copy.deepcopy(layer).to("sim")
            packing = "rows" if 70 % layer.group_size or bits == 8 else "prepared"
            assert (layer.weight.packing, moved.weight.packing) == ("tiles", packing)
            assert torch.equal(moved.dequantize().cpu(), layer.dequantize())
            unrounded = x @ layer.dequantize().T + layer.bias
            torch.testing.assert_close(moved(x.to("sim")).cpu(), unrounded)
            made_there = QuantizedLinear.from_float(linear.to("sim"), bits, group_size)
            loaded = QuantizedLinear(70, 37, bits=bits, group_size=group_size, device="sim")
            loaded.load_state_dict(state)
            torch.save(layer, file := io.BytesIO())
            mapped = torch.load(io.BytesIO(file.getvalue()), "sim", weights_only=False)
            for other in (moved, made_there, loaded, mapped):
                assert other.weight.packing == packing
                assert torch.equal(other.state_dict()["packed"].cpu(), state["packed"])
                assert torch.equal(other.cpu().weight.packed, state["packed"])
        experts = QuantizedWeight.from_float(torch.randn(3, 20, 40), 4)
        assert torch.equal(experts.to("sim").cpu().packed, experts.packed)
        """,
        DS_ACCELERATOR="sim",
    )


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 64), (4, 32)])
def test_a_weight_in_planes_acts_as_one_in_tiles(bits, group_size):
    tiles, x = weight_of(bits, 40, 192, group_size=group_size), torch.randn(3, 192)
    planes = repacked(tiles, tiles.device, "planes")
    assert planes.packing == "planes" and planes.symmetric == tiles.symmetric
    assert_close(planes.linear(x), tiles.linear(x))
    for change in (
        lambda w: w[8:30],
        lambda w: w[:, 64:],
        lambda w: torch.cat([w, w]),
        lambda w: w.clone().copy_(tiles.dequantize().flip(0)),
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: F.embedding(torch.tensor([39, 0]), w),
    ):
        assert torch.equal(change(planes), change(tiles))
    layer = QuantizedLinear(192, 40, bits=bits, group_size=group_size)
    layer.weight = nn.Parameter(planes)
    assert torch.equal(layer.state_dict()["packed"], tiles.packed)


def test_a_backend_chooses_its_packing():
    run_python("""
        import torch, opdeck
        from opdeck.backends.cpu import CPUAccelerator

        class InRows(CPUAccelerator):
            name, weight_packing = "in-rows", "rows"

        linear, x = torch.nn.Linear(64, 8), torch.randn(2, 64)
        tiled = opdeck.nn.QuantizedLinear.from_float(linear, 4)
        opdeck.set_accelerator(InRows())
        layer = opdeck.nn.QuantizedLinear.from_float(linear, 4)
        assert layer.weight.packing == "rows"
        torch.testing.assert_close(layer(x), tiled(x))
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), tiled(x))
        loaded = opdeck.nn.QuantizedLinear(64, 8, bits=4)
        loaded.load_state_dict(layer.state_dict())
        assert torch.equal(loaded.dequantize(), tiled.dequantize())
    """)


def weights_after_broadcasts():
    torch.manual_seed(dist.get_rank())
    by_hand, wrapped = layer_of(4), nn.Sequential(layer_of(8), nn.Linear(40, 2))
    dist.broadcast(by_hand.weight.data, 0)
    nn.parallel.DistributedDataParallel(wrapped)(torch.ones(96)).sum().backward()
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        dist.all_reduce(by_hand.weight)
    return by_hand.dequantize(), wrapped[0].dequantize()


def test_a_broadcast_reaches_the_codes():
    assert_close(*run_on_ranks(weights_after_broadcasts, 2), rtol=2e-7, atol=0)
