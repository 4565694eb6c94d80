"""Compares a hooked module's own code with each replacement, since a hook's name proves nothing."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils import torch_internals as internals
from opdeck._utils.devices import traits_of
from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import are_close, seeded_randn, tensors_in
from opdeck._utils.threads import run_in_new_thread
from opdeck.accelerator.selection import accelerator_for
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_library_name, trust
from opdeck.inject.calls import Call, TensorSpec, call_on_probe, has_transposed_heads

from .hooks import HOOKS
from .replacements import Replacement, ResultFormat, Results

trust("transformers", "kernels")

# The small scales reveal where an epsilon is added, and the large ones reveal clamps.
_SCALES = (1.0, 1e-3, 1e-6, 30.0, 1e4)


class Plan(NamedTuple):
    replacement: Replacement
    forms: tuple[ResultFormat, ...]


class _Trial(NamedTuple):
    scale: float
    dtype: torch.dtype | None  # of every tensor, or None for the call's own


class _Outcome(NamedTuple):
    results: Results
    tensors: list[Tensor]  # the results, the gradients, and the inputs as they were left


def find_replacement(call: Call, device: torch.device) -> tuple[Plan | str, Guard]:
    """A plan, or the reason that there is none. Either is valid while the returned guard holds."""
    found: list[Plan | str] = ["its code reads something that a trial cannot have"]
    checks: list[GuardedCheck] = []

    def experiment(recording: Recording) -> bool:
        traced = contextlib.nullcontext if _has_users_own_hook(call) else recording
        found.append(_choose(call, traced))
        return True

    def run() -> None:
        # A new thread starts on the first device, which may be another rank's.
        accelerator = None if device.index is None else accelerator_for(device.type)
        with accelerator.use_device(device.index) if accelerator else contextlib.nullcontext():
            checks.append(GuardedCheck(experiment))

    run_in_new_thread(run)
    guard = checks[0].guard
    if guard.trace.unsupported:
        return f"it runs {guard.trace.unsupported}, which is not transformers' code", guard
    return found[-1], guard


def _has_users_own_hook(call: Call) -> bool:
    """Whether a user put the hook on a class of their own, and so allows a kernel to replace it.

    That is not so for a subclass of a hooked class, or for a patch to a library's class.
    """
    return "kernel_layer_name" in vars(call.kind) and not is_library_name(call.kind.__module__)


def _choose(call: Call, recording: Recording) -> Plan | str:
    def own_code(probe: nn.Module, *args: object, **kwargs: object) -> Results:
        with recording():
            return _forward(probe, *args, **kwargs)

    hook = HOOKS[call.hook]
    trials = [*(_Trial(scale, torch.float32) for scale in _SCALES), _Trial(1.0, None)]
    expected = {trial: _run(own_code, call, trial) for trial in trials}
    for replacement in hook.candidates:
        # The reference will do, since each kernel is checked against it before its first use.
        ours = partial(replacement, hook.operator.on_reference)
        with tolerating(Exception):
            if all(_agrees(ours, call, trial, own) for trial, own in expected.items()):
                results = _autocast_results(call) if call.autocast else expected[trials[-1]].results
                return Plan(replacement, _forms(results))
    return "its values or gradients differ from ours"


def _forward(probe: nn.Module, *args: object, **kwargs: object) -> Results:
    return probe.forward(*args, **kwargs)  # looked up in the recording, so that it is guarded


def _agrees(replacement: Replacement, call: Call, trial: _Trial, own: _Outcome) -> bool:
    forms = _forms(own.results)

    def our_code(probe: nn.Module, *args: object, **kwargs: object) -> Results:
        if (results := replacement(probe, forms, *args, **kwargs)) is None:
            raise ValueError("the replacement does not take these arguments")
        return results

    ours = _run(our_code, call, trial)
    if type(ours.results) is not type(own.results) or _forms(ours.results) != forms:
        return False
    return are_close(ours.tensors, own.tensors)


def _forms(results: Results) -> tuple[ResultFormat, ...]:
    forms = []
    for result in tensors_in(results):
        if (transposed := has_transposed_heads(result)) is None:
            raise ValueError("no replacement lays a result out like this")
        forms.append(ResultFormat(result.dtype, transposed))
    return tuple(forms)


def _run(code: Callable[..., Results], call: Call, trial: _Trial) -> _Outcome:
    random = seeded_randn()
    inputs: list[Tensor] = []

    def make(spec: TensorSpec) -> Tensor:
        values = trial.scale * (random(*spec.trial_shape).to(trial.dtype or spec.dtype) + 0.5)
        inputs.append(spec.laid_out(values).requires_grad_(spec.needs_grad))
        return inputs[-1]

    with torch.enable_grad():
        results = call_on_probe(code, call, make)
        outputs = [result for result in tensors_in(results) if result.requires_grad]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        upstream = [random(*output.shape).to(output.dtype) for output in outputs]
        gradients = torch.autograd.grad(outputs, leaves, upstream) if leaves else ()
    return _Outcome(results, [*tensors_in(results), *gradients, *inputs])


def _autocast_results(call: Call) -> Results:
    """The results under the device's autocast, on fake tensors so as not to disturb a capture."""

    def make(spec: TensorSpec) -> Tensor:
        values = torch.empty(spec.trial_shape, dtype=spec.dtype, device=call.device_type)
        return spec.laid_out(values)

    can_fake = traits_of(call.device_type).has_fake_tensors
    with (
        internals.fake_mode() as fake,
        fake if can_fake else contextlib.nullcontext(),
        torch.autocast(call.device_type, call.autocast),
    ):
        return call_on_probe(_forward, call, make)
