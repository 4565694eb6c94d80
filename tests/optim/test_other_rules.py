"""Lion, Adagrad, LAMB and 8-bit moments, as optimizers."""

import copy
import io
import math

import pytest
import torch
from ops import optimizer_formulas as formulas
from torch.testing import assert_close

from opdeck.op_builder import create_op_builder
from opdeck.optim import FusedAdagrad, FusedAdamW, FusedLamb, FusedLion
from opdeck.testing import run_on_ranks

KINDS = {"adam": FusedAdamW, "lion": FusedLion, "adagrad": FusedAdagrad, "lamb": FusedLamb}
each_kind = pytest.mark.parametrize("name", KINDS)
each_width = pytest.mark.parametrize("bits", [32, 8])


def parameters(count=3):
    torch.manual_seed(0)
    return [torch.randn(3 + n, 100, requires_grad=True) for n in range(count)]


def step(optimizer, number):
    generator = torch.Generator().manual_seed(number)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.randn(param.shape, generator=generator)
    optimizer.step()


@pytest.mark.parametrize("count", [2, 20])  # many small ones are packed
def test_adagrad_is_torchs(count):
    options = {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.3, "initial_accumulator_value": 0.5}
    ours, theirs = (
        kind(parameters(count), **options) for kind in (FusedAdagrad, torch.optim.Adagrad)
    )
    for number in range(4):
        step(ours, number), step(theirs, number)
        if number == 1:
            states = [copy.deepcopy(each.state_dict()) for each in (ours, theirs)]
            ours.load_state_dict(states[1]), theirs.load_state_dict(states[0])
    assert_close(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])


@each_width
def test_adagrad_shares_its_state_beside_a_frozen_parameter(bits):
    trained, frozen = torch.ones(3, requires_grad=True), torch.ones(3)
    optimizer = FusedAdagrad([trained, frozen], state_bits=bits)
    optimizer.share_memory()
    shared = {key for key, tensor in optimizer.state[trained].items() if tensor.is_shared()}
    assert shared == ({"sum"} if bits == 32 else {"sum_codes", "offsets"})


def test_adagrad_takes_sparse_gradients():
    tables = [
        torch.nn.Embedding.from_pretrained(parameters()[2].detach(), False, sparse=True)
        for _ in "ab"
    ]
    for table, kind in zip(tables, (FusedAdagrad, torch.optim.Adagrad), strict=True):
        table(torch.tensor([1, 4, 1])).square().sum().backward()
        kind(table.parameters(), 0.1).step()
    assert_close(tables[0].weight, tables[1].weight)


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("name", ["lion", "lamb"])
def test_against_the_papers_formula(name, count):
    ours = KINDS[name](params := parameters(count), lr=0.1, betas=(0.8, 0.9), weight_decay=0.3)
    values = [param.detach().double() for param in params]
    moments = [[0 * value, 0 * value] for value in values]
    for number in range(4):
        step(ours, number)
        for param, value, own in zip(params, values, moments, strict=True):
            value.grad, rest = param.grad.double(), (0.3, False)
            if name == "lamb":
                rest = 1e-6, 0, 0.3, 0, torch.inf, False, True, torch.zeros(1, 2), 3, own.copy
            getattr(formulas, name)(value, own, number, 0.1, 0, 0.8, 0.9, *rest)
    assert_close(params, [value.float() for value in values])
    assert create_op_builder(name).kernel().name == "cpp"


@each_kind
@each_width
@pytest.mark.parametrize("count", [2, 20])
def test_a_checkpoint_resumes_exactly(name, bits, count):
    first = KINDS[name](params := parameters(count), state_bits=bits)
    step(first, 0)
    torch.save(first.state_dict(), file := io.BytesIO())
    second = KINDS[name](copies := copy.deepcopy(params), state_bits=bits)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    step(first, 1), step(second, 1)
    assert_close(copies, params, rtol=0, atol=0)


@each_kind
def test_eight_bits_take_a_quarter_of_the_bytes(name):
    sizes = []
    for bits in (8, 32):
        step(
            optimizer := KINDS[name]([torch.ones(256, 256, requires_grad=True)], state_bits=bits), 0
        )
        sizes.append(sum(t.nbytes for t in optimizer.state_dict()["state"][0].values()))
    assert sizes[0] / sizes[1] == pytest.approx(0.252, abs=0.001)


@pytest.mark.parametrize(
    ("name", "lr"), [("adam", 3e-3), ("lion", 3e-4), ("adagrad", 1e-2), ("lamb", 1e-2)]
)
def test_eight_bits_train_to_within_a_hundredth_of_the_loss(name, lr):
    losses = []
    for bits in (32, 8):
        torch.manual_seed(0)
        layers = torch.nn.Linear(32, 128), torch.nn.GELU(), torch.nn.Linear(128, 16)
        model, teacher = torch.nn.Sequential(*layers), torch.randn(32, 16) / 2
        optimizer = KINDS[name](model.parameters(), lr=lr, state_bits=bits)
        for size in [64] * 300 + [8192]:
            x = torch.randn(size, 32)
            loss = torch.nn.functional.cross_entropy(model(x), (x @ teacher).softmax(1))
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    assert losses[0] < math.log(16) - 1  # it has learnt


def _shards_follow_the_whole():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    for kind in KINDS.values():
        for bits, tolerance in ((32, 1e-5), (8, 0.05)):
            whole, places = parameters(), (Shard(0), Shard(1), Replicate())
            start = torch.cat(whole).detach()
            sharded = [
                torch.nn.Parameter(distribute_tensor(p.detach().clone(), mesh, [place]))
                for p, place in zip(whole, places, strict=True)
            ]
            ours, theirs = kind(sharded, lr=0.1, state_bits=bits), kind(whole, lr=0.1)
            for number in range(3):
                step(theirs, number)
                for param, source in zip(sharded, whole, strict=True):
                    param.grad = distribute_tensor(source.grad, mesh, param.placements)
                ours.step()
            error = torch.cat([p.full_tensor() for p in sharded]) - torch.cat(whole)
            tolerance *= (
                4 if kind is FusedLion and bits == 8 else 1
            )  # a sign that flips is a whole step
            assert error.norm() <= tolerance * (torch.cat(whole) - start).norm(), (kind, bits)


def test_shards_follow_the_whole():
    run_on_ranks(_shards_follow_the_whole, 2)
