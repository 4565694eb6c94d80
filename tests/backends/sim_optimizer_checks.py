"""Adam on a device that has none of our kernels. Run by test_sim.py."""

from unittest import mock

import pytest
import torch

from opdeck.backends.sim import kernels
from opdeck.ops._common.optimizers import stock
from opdeck.ops.adam import foreach
from opdeck.optim import FusedAdam, FusedAdamW

SIM = "sim:0"

pytestmark = pytest.mark.usefixtures("accelerator")


@pytest.fixture
def no_fused_step(monkeypatch):
    monkeypatch.setattr(stock, "take_step", lambda rule, call: False)


def started(kind, device, shapes, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(device)
    return params, kind(params, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "maximize": True, "amsgrad": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.0, 0.9)},
    ],
)
def test_adam_follows_torchs_when_the_counts_differ(no_fused_step, monkeypatch, options):
    monkeypatch.setattr(foreach, "_BATCH_VALUES", 16)  # the last tensor makes a second batch
    results = []
    for kind, device in ((FusedAdam, SIM), (torch.optim.Adam, "cpu")):
        params, optimizer = started(kind, device, [(), (0,), (3, 5), (7,)], lr=0.1, **options)
        for step in range(4):
            params[-1].grad = params[-1] * 2 if step % 2 else None
            optimizer.step()
        results.append(([param.cpu() for param in params], optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, check_device=False)


def test_adamw_makes_no_more_calls_for_a_tensor_than_torchs(no_fused_step):
    def launches(kind, tensors):
        _, optimizer = started(kind, SIM, [(3, 5)] * tensors)
        optimizer.step()
        with mock.patch.object(kernels, "launch", wraps=kernels.launch) as launch:
            optimizer.step()
        return launch.call_count

    ours, torchs = (
        [launches(kind, tensors) for tensors in (2, 12)] for kind in (FusedAdamW, torch.optim.AdamW)
    )
    assert 0 < ours[1] - ours[0] <= torchs[1] - torchs[0]
    assert ours[0] <= torchs[0] + 12  # for the corrections, which torch works out on the host


def test_a_step_needs_room_for_one_batch(no_fused_step, accelerator, monkeypatch):
    monkeypatch.setattr(foreach, "_BATCH_VALUES", 1 << 15)
    params, optimizer = started(FusedAdamW, SIM, [(1 << 14,)] * 8)
    optimizer.step()
    accelerator.reset_peak_memory_stats()
    optimizer.step()
    assert (
        accelerator.max_memory_allocated() - accelerator.memory_allocated() < 3 * params[0].nbytes
    )


@pytest.mark.parametrize("hiding", [{"weight_decay": 0.1}, {"eps": 4.0}])
def test_one_groups_settings_do_not_hide_a_faulty_fused_step(monkeypatch, hiding):
    def lose_small_squares(fused, call):
        run(fused, call)
        if fused.options["eps"] < 1 and not fused.options["weight_decay"]:
            call.params[0].fill_(torch.inf)

    run = stock._run
    monkeypatch.setattr(stock, "_run", lose_small_squares)
    monkeypatch.setattr(stock, "_verdicts", {})
    for options in (hiding, {}):
        (param,), optimizer = started(FusedAdam, SIM, [(7,)], **options)
        optimizer.step()
        assert param.isfinite().all()
    assert list(stock._verdicts.values()) == [True, False]
