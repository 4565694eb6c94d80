"""FusedAdam and FusedAdamW take the steps that torch's optimizers take."""

import copy
import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from opdeck import get_accelerator
from opdeck.optim import FusedAdam, FusedAdamW

PAIRS = [(FusedAdam, torch.optim.Adam), (FusedAdamW, torch.optim.AdamW)]
FEW = [(), (5,), (33, 7), (0,), (40000,)]
MANY = [(n, 3) for n in range(1, 13)]  # enough for the state to be packed
each_pair = pytest.mark.parametrize(("fused", "plain"), PAIRS)
each_size = pytest.mark.parametrize("shapes", [FEW, MANY], ids=["few", "many"])


def twins(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    return params, copy.deepcopy(params)


def train(*optimizers, steps=5, after=(), skip=lambda step, index: False):
    """The same random gradients for each optimizer; then their parameters must agree."""
    sets = [[p for group in o.param_groups for p in group["params"]] for o in optimizers]
    for step in range(steps):
        for index, alike in enumerate(zip(*sets, strict=True)):
            grad = torch.randn_like(alike[0])
            for param in alike:
                param.grad = None if skip(step, index) else grad.clone()
        for stepper in (*optimizers, *after):
            stepper.step()
    assert_close(*sets)


@each_pair
def test_signature_and_defaults_are_torchs(fused, plain):
    ours, theirs = (inspect.signature(cls).parameters.values() for cls in (fused, plain))
    described = [[(p.name, p.kind, p.default) for p in each] for each in (ours, theirs)]
    assert described[0][:-2] == described[1]
    optimizer = fused(twins(FEW)[0])
    assert optimizer.defaults == plain(twins(FEW)[0]).defaults
    assert isinstance(optimizer, plain)


@given(
    pair=st.sampled_from(PAIRS),
    shapes=st.sampled_from([FEW, MANY]),
    lr=st.sampled_from([0.0, 1e-3, 0.1]),
    betas=st.tuples(*[st.sampled_from([0.0, 0.5, 0.9, 0.999])] * 2).filter(lambda b: b[0] <= b[1]),
    eps=st.sampled_from([1e-8, 1e-2]),
    weight_decay=st.sampled_from([0.0, 0.1]),
    amsgrad=st.booleans(),
    maximize=st.booleans(),
)
def test_any_options(pair, shapes, **options):
    options["eps"] = max(options["eps"], 1e-2 * (options["betas"][1] < 0.9))  # keeps it stable
    ours, theirs = (cls(params, **options) for cls, params in zip(pair, twins(shapes), strict=True))
    train(ours, theirs)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@each_pair
@each_size
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_round_once_like_torchs_fused_step(fused, plain, shapes, dtype):
    a, b = twins(shapes, dtype)
    options = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1}
    ours, exact = fused(a, **options), plain([p.detach().double() for p in b], **options)
    wide = exact.param_groups[0]["params"]
    for _ in range(4):
        for param, twin in zip(a, wide, strict=True):
            param.grad = torch.randn_like(param)
            twin.copy_(param.detach()).grad = param.grad.double()
            for key, value in ours.state.get(param, {}).items():
                exact.state[twin][key].copy_(value)
        ours.step(), exact.step()
        assert_close(a, [p.to(dtype) for p in wide], rtol=torch.finfo(dtype).eps, atol=1e-6)
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {dtype}


@each_pair
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128])
def test_wide_and_complex_parameters(fused, plain, dtype):
    a, b = twins(FEW[:4], dtype)
    train(fused(a, lr=0.1, amsgrad=True), plain(b, lr=0.1, amsgrad=True))


@each_pair
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),  # moves beta1 too
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 6),
    ],
)
@pytest.mark.filterwarnings("error")
def test_groups_and_schedulers(fused, plain, schedule):
    def make(cls, params):
        groups = [
            {"params": params[:9], "weight_decay": 0.2},
            {"params": params[9:12], "lr": 0.03, "amsgrad": True, "maximize": True},
            {"params": []},
        ]
        optimizer = cls(groups, lr=0.01)
        optimizer.add_param_group({"params": params[12:], "betas": (0.8, 0.9)})
        return optimizer

    optimizers = list(map(make, (fused, plain), twins(MANY + FEW)))
    train(*optimizers, steps=8, after=list(map(schedule, optimizers)))


@each_size
def test_parameters_that_sit_out_some_steps_keep_their_own_count(shapes):
    a, b = twins(shapes)
    ours, theirs = FusedAdamW(a, lr=0.1), torch.optim.AdamW(b, lr=0.1)
    train(ours, theirs, steps=9, skip=lambda step, index: step % 2 and (step + index) % 3 == 0)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    train(ours, theirs, skip=lambda *_: True)


def test_one_group_of_several_dtypes_and_layouts():
    def make():
        torch.manual_seed(0)
        images = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        values = [images, torch.randn(6, 9).t(), torch.randn(20)[::2], torch.randn(7).double()]
        return [value.requires_grad_() for value in values]

    train(FusedAdamW(make(), lr=0.1), torch.optim.AdamW(make(), lr=0.1))


@each_size
def test_tensors_as_rate_and_betas(shapes):
    def make(cls, params):
        return cls(params, torch.tensor(0.1), (torch.tensor(0.75), torch.tensor(0.875)))

    optimizers = list(map(make, (FusedAdamW, torch.optim.AdamW), twins(shapes)))
    train(*optimizers, after=[torch.optim.lr_scheduler.StepLR(o, 2) for o in optimizers])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_stepped_twice():
    a, b = twins([(200000,)])
    train(FusedAdamW(a * 2, lr=0.1), torch.optim.AdamW(b * 2, lr=0.1, foreach=False))


@each_size
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler(shapes, unscale_first, fused):
    runs = []
    for cls, params in zip((FusedAdamW, torch.optim.AdamW), twins(shapes), strict=True):
        optimizer = cls(params, lr=0.1, eps=0.1, fused=fused if cls is FusedAdamW else None)
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(sum(param.square().sum() for param in params)).backward()
            if step in (0, 2):
                params[1].grad[0] = torch.inf
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 256
        assert optimizer.state[params[0]]["step"] == 3
        runs.append((params, [p.grad for p in params], optimizer.state_dict()["state"]))
    assert_close(*runs)


def test_grad_scaler_with_fp16_parameters():
    param = torch.ones(4, dtype=torch.float16, requires_grad=True)
    optimizer, scaler = FusedAdam([param], lr=0.25), torch.amp.GradScaler("cpu", 64.0)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert (param.tolist(), param.grad.tolist()) == ([0.75] * 4, [1.0] * 4)


def test_closure_hooks_and_profiler():
    (param,), _ = twins([(4,)])
    optimizer, calls = FusedAdam([param]), []

    def closure():
        loss = param.square().sum()
        loss.backward()
        calls.append("closure")
        return loss

    with (
        optimizer.register_step_pre_hook(lambda *_: calls.append("before")),
        optimizer.register_step_post_hook(lambda *_: calls.append("after")),
        torch.no_grad(),
    ):
        assert optimizer.step(closure) > 0
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        optimizer.step()
    assert calls == ["before", "closure", "after", "global"]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert {"Optimizer.step#FusedAdam.step", "opdeck::adam_"} <= {e.name for e in profile.events()}


@each_size
def test_autograd_notices_a_step(shapes):
    params, _ = twins(shapes)
    optimizer = FusedAdam(params)
    for _ in range(2):
        loss = sum(param.square().sum() for param in params)
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@each_size
def test_a_captured_step_follows_a_tensor_rate(shapes):
    accelerator, rate = get_accelerator(), torch.tensor(0.1)
    a, b = twins(shapes)
    ours, theirs = FusedAdamW(a, lr=rate, capturable=True), torch.optim.AdamW(b, lr=rate)
    train(ours, theirs, steps=1)
    graph = accelerator.create_graph()
    with accelerator.capture_to_graph(graph):
        ours.step()
    for _ in range(3):
        rate /= 2
        accelerator.replay_graph(graph)
        theirs.step()
    assert_close(a, b)


@each_size
def test_the_first_step_is_not_captured_since_a_replay_would_reset_the_state(shapes):
    accelerator = get_accelerator()
    a, b = twins(shapes)
    ours = FusedAdamW(a)
    for param in a:
        param.grad = torch.ones_like(param)
    with (
        pytest.raises(RuntimeError, match="take one step before the capture"),
        accelerator.capture_to_graph(accelerator.create_graph()),
    ):
        ours.step()
    assert not ours.state
    train(ours, torch.optim.AdamW(b))
    assert_close(a, b)


def test_a_compiled_step():
    a, b = twins(MANY)
    ours = FusedAdamW(a, lr=0.1)
    ours.step = torch.compile(ours.step, backend="aot_eager")
    train(ours, torch.optim.AdamW(b, lr=0.1))
