"""A step that is refused changes nothing, whichever group holds the fault."""

import copy

import pytest
import torch
from torch.testing import assert_close

from opdeck.optim import FusedAdam, FusedAdamW


def _grad(change):
    return lambda optimizer, param: setattr(param.grad, "data", change(param.grad.data))


def _option(**options):
    return lambda optimizer, param: optimizer.param_groups[-1].update(options)


def _state(**entries):
    return lambda optimizer, param: optimizer.state[param].update(entries)


def _expand(optimizer, param):
    param.data = torch.ones(1).expand(param.shape)


FAULTS = {
    "sparse gradient": (lambda o, p: setattr(p, "grad", p.grad.to_sparse()), "must be dense"),
    "short gradient": (_grad(lambda grad: grad[:2]), r"must have shape \[4\], not \[2\]"),
    "integer gradient": (_grad(lambda grad: grad.int()), r"grads\[\d+\] must"),
    "expanded parameter": (_expand, "is expanded"),
    "freed gradient": (lambda o, p: p.grad.untyped_storage().resize_(0), "has no memory"),
    "beta of one": (_option(betas=(0.9, 1.0)), r"betas must lie in \[0, 1\)"),
    "NaN rate": (_option(lr=float("nan")), "lr must be finite"),
    "two rates": (_option(lr=torch.ones(2)), "must hold one value"),
    "differentiable": (_option(differentiable=True), "cannot be differentiated"),
}
STATE_FAULTS = {
    "short moment": (_state(exp_avg_sq=torch.ones(3)), r"exp_avg_sqs\[\d+\] must have shape"),
    "narrow moment": (_state(exp_avg=torch.ones(4).half()), r"exp_avgs\[\d+\] must have dtype"),
    "moment elsewhere": (_state(exp_avg=torch.ones(4, device="meta")), "must be on cpu"),
    "two step counts": (_state(step=torch.ones(2)), "must hold one value"),
    "another optimizer's": (lambda o, p: o.state[p].pop("exp_avg"), "is not Adam's"),
}
CASES = [(name, 0) for name in FAULTS] + [(name, 2) for name in FAULTS | STATE_FAULTS]


@pytest.mark.parametrize("sizes", [(3,), (12,), (12, 2), (12, 9), (2, 12)], ids=str)
@pytest.mark.parametrize(("name", "steps_before"), CASES)
def test_nothing_changes(name, steps_before, sizes):
    groups = [[torch.randn(4, requires_grad=True) for _ in range(size)] for size in sizes]
    params = [param for group in groups for param in group]
    for param in params:
        param.grad = torch.randn(4)
    optimizer = FusedAdamW([{"params": group} for group in groups], lr=0.1)
    for _ in range(steps_before):
        optimizer.step()
    break_it, message = (FAULTS | STATE_FAULTS)[name]
    break_it(optimizer, params[-1])

    def snapshot():
        states = optimizer.state_dict()["state"].values()
        values = [value for state in states for value in state.values() if not value.is_meta]
        return copy.deepcopy(([p.detach() for p in params], values, len(states)))

    before = snapshot()
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert_close(snapshot(), before, rtol=0, atol=0)


@pytest.mark.parametrize("cls", [FusedAdam, FusedAdamW])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1.0}, "learning rate"),
        ({"betas": (1.0, 0.9)}, "beta"),
        ({"eps": -1.0}, "epsilon"),
        ({"weight_decay": -1.0}, "weight_decay"),
        ({"differentiable": True}, "use torch.optim"),
    ],
)
def test_bad_arguments(cls, options, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        cls([torch.ones(1)], **options)


def test_a_checkpoint_of_another_model_is_not_loaded():
    optimizer = FusedAdamW([torch.ones(1)], lr=0.5)
    with pytest.raises(ValueError, match="doesn't match"):
        optimizer.load_state_dict(torch.optim.AdamW([torch.ones(1), torch.ones(1)]).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5
