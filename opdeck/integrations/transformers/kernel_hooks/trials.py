"""Runs a hooked module's own code beside our formulas, since a hook's name proves nothing."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils import torch_internals as internals
from opdeck._utils.devices import traits_of
from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import are_close, tensors_in
from opdeck._utils.threads import run_in_new_thread
from opdeck.accelerator.selection import accelerator_for
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_library_name, trust
from opdeck.inject.calls import Call, TensorSpec, is_transposed, on_twin

from .formulas import Form, Formula, Results
from .hooks import HOOKS

trust("transformers", "kernels")

# The small ones show where an epsilon stands, and the large ones show clamps.
_SCALES = (1.0, 1e-3, 1e-6, 30.0, 1e4)


class Plan(NamedTuple):
    formula: Formula
    forms: tuple[Form, ...]


class _Trial(NamedTuple):
    scale: float
    dtype: torch.dtype | None  # of every tensor, or None for the call's own


class _Outcome(NamedTuple):
    results: Results
    tensors: list[Tensor]  # the results, the gradients, and the inputs as they were left


def try_formulas(call: Call, device: torch.device) -> tuple[Plan | str, Guard]:
    """A plan or the reason for none, which stands while the guard on the module's code holds."""
    found: list[Plan | str] = ["its code reads something that a trial cannot have"]
    verdicts: list[GuardedCheck] = []

    def experiment(recording: Recording) -> bool:
        found.append(_choose(call, contextlib.nullcontext if _invites_kernels(call) else recording))
        return True

    def run() -> None:
        # A new thread starts on the first device, which may be another rank's.
        accelerator = None if device.index is None else accelerator_for(device.type)
        with accelerator.use_device(device.index) if accelerator else contextlib.nullcontext():
            verdicts.append(GuardedCheck(experiment))

    run_in_new_thread(run)
    guard = verdicts[0].guard
    if guard.trace.unsupported:
        return f"it runs {guard.trace.unsupported}, which is not transformers' code", guard
    return found[-1], guard


def _invites_kernels(call: Call) -> bool:
    """Whoever puts a hook on a class of their own says that a kernel may skip its code.

    That does not go for a subclass, or for a patch to a library's class.
    """
    return "kernel_layer_name" in vars(call.kind) and not is_library_name(call.kind.__module__)


def _choose(call: Call, recording: Recording) -> Plan | str:
    def own_code(twin: nn.Module, *args: object, **kwargs: object) -> Results:
        with recording():
            return _forward(twin, *args, **kwargs)

    hook = HOOKS[call.hook]
    trials = [*(_Trial(scale, torch.float32) for scale in _SCALES), _Trial(1.0, None)]
    expected = {trial: _run(own_code, call, trial) for trial in trials}
    for formula in hook.formulas:
        # The reference will do, since each kernel is checked against it before its first use.
        ours = partial(formula, hook.operator.on_reference)
        with tolerating(Exception):
            if all(_agrees(ours, call, trial, own) for trial, own in expected.items()):
                results = _autocast_results(call) if call.autocast else expected[trials[-1]].results
                return Plan(formula, _forms(results))
    return "its values or gradients differ from ours"


def _forward(twin: nn.Module, *args: object, **kwargs: object) -> Results:
    return twin.forward(*args, **kwargs)  # looked up in the recording, so that it is guarded


def _agrees(formula: Formula, call: Call, trial: _Trial, own: _Outcome) -> bool:
    forms = _forms(own.results)

    def our_code(twin: nn.Module, *args: object, **kwargs: object) -> Results:
        if (results := formula(twin, forms, *args, **kwargs)) is None:
            raise ValueError("the formula does not take these arguments")
        return results

    ours = _run(our_code, call, trial)
    if type(ours.results) is not type(own.results) or _forms(ours.results) != forms:
        return False
    return are_close(ours.tensors, own.tensors)


def _forms(results: Results) -> tuple[Form, ...]:
    forms = []
    for result in tensors_in(results):
        if (transposed := is_transposed(result)) is None:
            raise ValueError("no formula lays a result out like this")
        forms.append(Form(result.dtype, transposed))
    return tuple(forms)


def _run(code: Callable[..., Results], call: Call, trial: _Trial) -> _Outcome:
    generator = torch.Generator().manual_seed(0)
    inputs: list[Tensor] = []

    def random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def make(spec: TensorSpec) -> Tensor:
        values = trial.scale * (random(spec.trial_shape, trial.dtype or spec.dtype) + 0.5)
        inputs.append(spec.laid_out(values).requires_grad_(spec.needs_grad))
        return inputs[-1]

    with torch.enable_grad():
        results = on_twin(code, call, make)
        outputs = [result for result in tensors_in(results) if result.requires_grad]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        upstream = [random(tuple(output.shape), output.dtype) for output in outputs]
        gradients = torch.autograd.grad(outputs, leaves, upstream) if leaves else ()
    return _Outcome(results, [*tensors_in(results), *gradients, *inputs])


def _autocast_results(call: Call) -> Results:
    """Each device casts other operators. Fake tensors tell which without disturbing a capture."""

    def make(spec: TensorSpec) -> Tensor:
        values = torch.empty(spec.trial_shape, dtype=spec.dtype, device=call.device_type)
        return spec.laid_out(values)

    can_fake = traits_of(call.device_type).has_fake_tensors
    with (
        internals.fake_mode() as fake,
        fake if can_fake else contextlib.nullcontext(),
        torch.autocast(call.device_type, call.autocast),
    ):
        return on_twin(_forward, call, make)
