"""Checks each configuration's values on one call, and times those that are right."""

import statistics
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from opdeck._utils.torch_internals import tree_map_only
from opdeck.op_builder.contract.operator import Function, Operator
from opdeck.op_builder.selection.harness.arguments import Arguments
from opdeck.op_builder.selection.harness.results import results_of

from .clock import Clock

_ROUNDS = 7
_ULPS = 8  # matmuls on tensor cores round each of their terms
_FP32_RTOL = 1e-4
_TF32_RTOL = 2.0**-6
_PIECE = 2**20  # values that are compared at a time


def faults_of(
    operator: Operator, configurations: Mapping[str, Function], args: Arguments
) -> dict[str, str]:
    """The reason for each configuration that fails. An out-of-memory error is raised instead."""

    def results(function: Function) -> list[Tensor]:
        own = tree_map_only(Tensor, Tensor.clone, args) if operator.writes else args
        return results_of(operator, function, own)

    expected, faults = results(operator.on_reference), {}
    for name, function in configurations.items():
        try:
            if not _agree(results(function), expected):
                faults[name] = "it disagrees with the reference"
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]  # a compiler quotes the source first
            faults[name] = f"it raised {type(error).__name__}: {last_line}"
    return faults


def times_of(
    configurations: Mapping[str, Function], args: Arguments, clock: Clock
) -> dict[str, float]:
    """Each one's median time. The runs are interleaved, so that clock drift affects all alike."""
    calls = {name: partial(function, *args) for name, function in configurations.items()}
    rounds = [{name: clock(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    layouts = [[(t.shape, t.dtype, t.device) for t in each] for each in (actual, expected)]
    return layouts[0] == layouts[1] and all(map(_is_close, actual, expected))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Each value's tolerance is relative to its own magnitude and to the RMS of those around it."""
    if not (actual.is_floating_point() and actual.numel()):
        return torch.equal(actual, expected)
    least = _FP32_RTOL if _multiplies_in_fp32(actual.device) else _TF32_RTOL
    rtol = max(_ULPS * torch.finfo(actual.dtype).eps, least)
    pieces = (tensor.flatten().split(_PIECE) for tensor in (actual, expected))
    for found, wanted in zip(*pieces, strict=True):
        rms = float(wanted.float().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
        if not torch.allclose(found.float(), wanted.float(), rtol, rtol * rms, equal_nan=True):
            return False
    return True


def _multiplies_in_fp32(device: torch.device) -> bool:
    """A program may allow TF32, and the reference's own products then lose half their bits."""
    identity = torch.eye(256, dtype=torch.float32, device=device)
    values = identity * (1 + 2.0**-20)
    return torch.equal(values @ identity, values)
