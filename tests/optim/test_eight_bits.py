"""8-bit moments follow fp32 ones under outliers and periodic gradients, and old state opens."""

import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from opdeck.optim import FusedAdagrad, FusedAdam, FusedLamb, FusedLion

each_kind = pytest.mark.parametrize("kind", [FusedAdam, FusedAdagrad, FusedLion, FusedLamb])


def moves(kind, grads, **options):
    """How far the gradients take a parameter, with 8-bit moments and with fp32 ones."""
    if kind is FusedLamb:  # whose trust ratio would hide the size of the steps
        options["trust_bounds"] = (1, 1)
    results = []
    for bits in (8, 32):
        param = torch.zeros_like(grads[0], requires_grad=True)
        optimizer = kind([param], lr=1e-2, state_bits=bits, **options)
        for param.grad in grads:
            optimizer.step()
        results.append(param.detach())
    return results


def assert_about_as_far(ours, exact):
    assert 0.9 < ours.norm() / exact.norm() < 1.1
    assert (ours - exact).norm() < 0.25 * exact.norm()


@each_kind
@pytest.mark.parametrize(
    ("step", "outliers", "factor", "usual"),
    [(20, 1, 1e8, 1), (0, 1, 1e8, 1), (20, 1, 1e8, 1e-5), (20, 200, 1e8, 1), (20, 1, 1e13, 1e-3)],
)
def test_the_neighbours_of_an_outlier_move_as_in_fp32(kind, step, outliers, factor, usual):
    grads = (torch.randn(200, 4, 256) + 0.5) * usual
    grads[step, :, :outliers] *= factor
    assert_about_as_far(*(each[:, outliers:] for each in moves(kind, grads)))


@pytest.mark.parametrize(
    ("kind", "options"), [(FusedAdam, {}), (FusedAdam, {"amsgrad": True}), (FusedAdagrad, {})]
)
def test_rows_that_are_first_met_after_an_outlier(kind, options):
    grads = torch.randn(200, 16, 64) + 0.5
    grads[:10, 1::2] = 0
    grads[:10, ::2] *= 1e8
    assert_about_as_far(*(each[1::2] for each in moves(kind, grads, **options)))


def test_an_overflow_or_a_nan_stays_in_its_own_place():
    grads = torch.randn(100, 2, 256) + 0.5
    grads[5, :, 0] = torch.tensor([1e30, torch.nan])
    ours, exact = moves(FusedAdagrad, grads)
    assert ours[1, 0].isnan()
    assert 0.9 < ours[:, 1:].norm() / exact[:, 1:].norm() < 1.2


def test_rows_that_are_seldom_met_cost_their_neighbours_no_precision():
    grads = torch.randn(300, 4, 256)
    grads[1:, :, :64] = 0
    ours, exact = (each[:, 64:] for each in moves(FusedAdam, grads))
    assert (ours - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(("kind", "key"), [(FusedAdagrad, "sum"), (FusedAdam, "exp_avg_sq")])
def test_no_period_resonates_with_the_rounding(kind, key):
    """Each parameter is met at its own period, which its step count stands for."""
    periods = [*range(1, 35), 55, 64, 89, 143, 144, 233, 256, 377, 610, 987, 1024, 2584, 4181]
    grad = torch.rand(256) + 0.5
    grad[0] = 2**-10  # so that the block has three mantissa bits
    params = [torch.zeros(256, requires_grad=True) for _ in range(len(periods) + 1)]
    optimizer = kind([{"params": params[1:], "state_bits": 8}, {"params": params[:1]}], lr=1e-2)
    for param in params:
        param.grad = grad
    for _ in range(300):
        optimizer.step()
        for param, period in zip(params[1:], periods, strict=True):
            optimizer.state[param]["step"] += period - 1
    optimizer.param_groups[0]["state_bits"] = 32
    optimizer.step()
    exact, *moments = (optimizer.state[param][key] for param in params)
    errors = {p: (m / exact).sqrt().std().item() for p, m in zip(periods, moments, strict=True)}
    assert max(errors.values()) < 0.2, errors


def test_adagrad_on_a_row_that_is_met_every_144_steps():
    grad, zero = torch.rand(4, 256) + 0.5, torch.zeros(4, 256)
    errors = {}
    for period in (143, 144):
        ours, exact = moves(FusedAdagrad, ([grad] + [zero] * (period - 1)) * 60)
        errors[period] = (ours - exact).norm() / exact.norm()
    assert errors[144] < 2 * errors[143] < 0.05


def test_a_slow_moment_moves_after_fp32_has_run_out_of_step_counts():
    params = [torch.zeros(256, requires_grad=True) for _ in range(2)]
    optimizer = FusedAdam([{"params": params[:1], "state_bits": 8}, {"params": params[1:]}])
    params[0].grad = params[1].grad = torch.rand(256) + 0.5
    optimizer.step()
    for param in params:
        optimizer.state[param]["step"].fill_(2**24 - 2)
    for _ in range(2000):
        optimizer.step()
    optimizer.param_groups[0]["state_bits"] = 32
    optimizer.step()
    ours, exact = (optimizer.state[param]["exp_avg_sq"] for param in params)
    assert (ours - exact).norm() < 0.1 * exact.norm()
    assert optimizer.state[params[1]]["step"] == 2**24


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_resumes(version):
    saved = torch.load(Path(__file__).with_name(f"eight_bit_v{version}.pt"))
    optimizer = FusedAdam([param := saved["before"].requires_grad_()], state_bits=8)
    optimizer.load_state_dict(saved["optimizer"])
    param.grad = saved["grad"]
    optimizer.step()
    assert_close(param, saved["after"])


def test_the_lowest_code_of_version_1_is_a_value():
    optimizer = FusedAdagrad([param := torch.zeros(2, requires_grad=True)], lr=1, state_bits=8)
    state = optimizer.state_dict()
    state["state"][0]["sum_codes"] = torch.tensor([0, 8], dtype=torch.uint8)
    state["state"][0]["offsets"] = torch.tensor([[127 * 8]], dtype=torch.int16)  # sums of 1 and 2
    optimizer.load_state_dict(state)
    param.grad = torch.ones(2)
    optimizer.step()
    assert_close(param, -torch.tensor([2.0, 3.0]).rsqrt())


@pytest.mark.parametrize("offset", [7 << 11, -1])
def test_a_later_version_is_refused(offset):
    optimizer = FusedAdagrad([torch.zeros(2, requires_grad=True)], state_bits=8)
    before, later = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    later["state"][0]["offsets"].fill_(offset)
    with pytest.raises(ValueError, match="reads versions 1 and 2"):
        optimizer.load_state_dict(later)
    assert_close(optimizer.state_dict()["state"], before["state"])
