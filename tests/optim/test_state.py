"""Checkpoints in both directions, compensation, and state that the user changes."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from opdeck.optim import FusedAdamW

each_count = pytest.mark.parametrize("count", [2, 12])  # separate state, and packed


def parameters(count, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(n + 1, 5, generator=generator) for n in range(count))
    return [torch.nn.Parameter(value.to(dtype)) for value in values]


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


def train(optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params_of(optimizer):
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
    return optimizer


def resumed(source, cls, **options):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    optimizer = cls(copy.deepcopy(params_of(source)), **options)
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    return optimizer


def operators_of_a_step(optimizer):
    with torch.profiler.profile() as profile:
        optimizer.step()
    return [event.name for event in profile.events() if event.name.startswith("opdeck::")]


@each_count
@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@pytest.mark.parametrize("order", [1, -1], ids=["into torch", "from torch"])
def test_training_goes_on_from_the_others_checkpoint(count, kind, order):
    first, second = (FusedAdamW, torch.optim.AdamW)[::order]
    source = train(first(parameters(count), lr=0.05, weight_decay=0.2, **kind), range(3))
    target = resumed(source, second)
    assert target.state_dict()["param_groups"] == source.state_dict()["param_groups"]
    assert_close(target.state_dict()["state"], source.state_dict()["state"], rtol=0, atol=0)
    assert_close(*(params_of(train(each, range(3, 9))) for each in (source, target)))


@each_count
def test_the_state_dict_has_torchs_form(count):
    ours, theirs = (train(c(parameters(count)), [0]) for c in (FusedAdamW, torch.optim.AdamW))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert list(ours.state_dict()["state"][0]) == list(theirs.state_dict()["state"][0])
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_stride=True)


@pytest.mark.parametrize("form", [int, lambda step: step.double()])
def test_other_forms_of_the_step_count_load(form):
    source = train(torch.optim.AdamW(parameters(2)), range(3))
    saved = copy.deepcopy(source.state_dict())
    for state in saved["state"].values():
        state["step"] = form(state["step"])
    target = FusedAdamW(copy.deepcopy(params_of(source)))
    target.load_state_dict(saved)
    assert_close(*(params_of(train(each, [3])) for each in (source, target)))


@each_count
def test_a_deep_copy_trains_alike_and_apart(count):
    original = train(FusedAdamW(parameters(count)), range(2))
    twin = copy.deepcopy(original)
    assert_close(*(params_of(train(each, [2, 3])) for each in (original, twin)), rtol=0, atol=0)


def test_small_tensors_take_the_packed_operator_after_loading_too():
    optimizer = train(FusedAdamW(parameters(12)), [0])
    assert operators_of_a_step(optimizer) == ["opdeck::packed_adam_"]
    loaded = train(resumed(optimizer, FusedAdamW), [1])
    assert operators_of_a_step(loaded) == ["opdeck::packed_adam_"]


def _redirect(optimizer, param):
    moment = optimizer.state[param]["exp_avg"]
    optimizer.kept = moment.data
    moment.data = torch.ones_like(param)


def _relayout(optimizer, param):
    param.data = param.data.t().contiguous().t()


EDITS = {
    "in place": lambda o, p: o.state[p]["exp_avg"].fill_(1),
    "step in place": lambda o, p: o.state[p]["step"].zero_(),
    "new tensor": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "new dict": lambda o, p: o.state.update({p: {k: v * 2 for k, v in o.state[p].items()}}),
    "redirected": _redirect,
    "deleted": lambda o, p: o.state.pop(p),
    "cleared": lambda o, p: o.state.clear(),
    "extra entry": lambda o, p: o.state[p].update(note="mine"),
    "new weights": lambda o, p: setattr(p, "data", torch.ones_like(p)),
    "new layout": _relayout,
    "reordered": lambda o, p: params_of(o).reverse(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_to_packed_state_count(edit):
    results = []
    for cls in (FusedAdamW, torch.optim.AdamW):
        optimizer = train(cls(parameters(12), lr=0.1), range(2))
        edit(optimizer, params_of(optimizer)[5])
        params = params_of(train(optimizer, range(2, 4)))
        results.append((params, [optimizer.state[param]["exp_avg"] for param in params]))
    assert_close(*results)


@each_count
def test_amsgrad_can_be_turned_on_later(count):
    optimizer = train(FusedAdamW(parameters(count)), range(2))
    optimizer.param_groups[0]["amsgrad"] = True
    for state in train(optimizer, [2]).state.values():
        assert torch.equal(state["max_exp_avg_sq"], state["exp_avg_sq"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("compensated", "expected"), [(True, 0.9), (False, 1.0)])
def test_a_thousand_small_updates(dtype, compensated, expected):
    param = torch.ones(100, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = FusedAdamW([param], lr=1e-4, weight_decay=0, compensated=compensated)
    for _ in range(1000):
        optimizer.step()
    assert (param.float() - expected).abs().max() <= 2**-8  # bf16's spacing just under 1


def test_compensated_bf16_follows_fp32():
    start = parameters(12, torch.bfloat16)
    exact = train(torch.optim.AdamW([p.detach().float() for p in start], 3e-4), range(200))
    errors = {}
    for compensated in (True, False):
        optimizer = FusedAdamW(copy.deepcopy(start), 3e-4, compensated=compensated)
        params = params_of(train(optimizer, range(200)))
        totals = [p.float() + optimizer.state[p].get("compensation", 0) for p in params]
        errors[compensated] = (torch.cat(totals) - torch.cat(params_of(exact))).abs().mean()
    assert errors[True] < 1e-4 < errors[False] / 10


@each_count
def test_a_compensated_checkpoint_resumes_exactly_and_loads_into_torch(count):
    source = train(FusedAdamW(parameters(count, torch.bfloat16), compensated=True), range(3))
    ours, theirs = resumed(source, FusedAdamW), resumed(source, torch.optim.AdamW)
    for optimizer in (source, ours, theirs):
        train(optimizer, [3])
    assert_close(ours.state_dict()["state"], source.state_dict()["state"], rtol=0, atol=0)
    assert_close(params_of(ours), params_of(source), rtol=0, atol=0)
    assert_close(params_of(theirs), params_of(source), rtol=2**-6, atol=1e-4)


@each_count
def test_compensation_starts_from_a_torch_checkpoint(count):
    source = train(torch.optim.AdamW(parameters(count, torch.bfloat16)), range(3))
    state = train(resumed(source, FusedAdamW, compensated=True), [3]).state_dict()["state"][1]
    assert (state["step"], state["exp_avg_sq"].dtype) == (4, torch.float32)
    assert state["compensation"].any()


def test_compensation_is_a_groups_choice_and_only_for_16_bits():
    narrow, opted_out, wide = [parameters(1, t)[0] for t in (*[torch.bfloat16] * 2, torch.float32)]
    groups = [{"params": [narrow, wide]}, {"params": [opted_out], "compensated": False}]
    optimizer = FusedAdamW(groups, compensated=True)
    sum(param.sum() for param in (narrow, opted_out, wide)).backward()
    optimizer.step()
    assert [p for p, state in optimizer.state.items() if "compensation" in state] == [narrow]


def test_a_stored_compensated_checkpoint_still_resumes():
    """The fixture was saved after 500 of the thousand small updates above."""
    stored = json.loads(Path(__file__).with_name("compensated_v1.json").read_text())

    def tensor(entry):
        return torch.tensor(entry["values"], dtype=getattr(torch, entry["dtype"]))

    param = tensor(stored["parameter"]).requires_grad_()
    param.grad = torch.ones_like(param)
    optimizer = FusedAdamW([param])
    state = {key: tensor(entry) for key, entry in stored["state"].items()}
    optimizer.load_state_dict({"state": {0: copy.deepcopy(state)}, **stored["options"]})
    assert_close(optimizer.state[param], state, rtol=0, atol=0)
    for _ in range(500):
        optimizer.step()
    total = param.float() + optimizer.state[param]["compensation"]
    assert_close(total, torch.full_like(total, 0.9), rtol=0, atol=1e-3)
