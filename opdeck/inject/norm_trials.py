"""Runs a module of any class on opdeck's norm kernels, if a trial shows that it computes a norm.

A class's name proves nothing. So on the first call of each kind, a probe of the module runs beside
every variant in `norm_forms`, on tiny, ordinary and huge inputs. A changed attribute or a patch to
the code brings a new trial. User code, remote code included, is tried only if it has no branch or
side effect. The epsilon must be an attribute of the module or a constant in its class.

The module's own code runs in training mode, with gradients on, under autocast and under
`torch.compile`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import are_close, seeded_randn
from opdeck._utils.torch_internals import without_autocast
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_own_name
from opdeck.graphs.modes import is_plain_inference
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.norm import NormBuilder, reference
from opdeck.ops.norm.functions import fastest_norm
from opdeck.ops.norm.operators import gated_norm

from .calls import UNKNOWN, Call, TensorSpec, call_on_probe, describe, has_transposed_heads
from .norm_forms import NormForm, Operators, epsilons_in, forms_for, sizes_in, tensors_of

_KERNELS = Operators(fastest_norm, gated_norm)
_REFERENCES = Operators(reference.norm, reference.gated_norm)
_LARGE = 1e6  # for inputs and weights alike, so that a clamp shows
_ANY_WIDTH, _WIDEST_GUESS = 64, 2**16
_MOST_PLANS = 1024
# Every trial runs on the CPU. This device type makes it use the references, so that a model on
# another device builds no CPU kernel.
_ELSEWHERE = "meta"


class _Plan(NamedTuple):
    """A variant, with the dtype and memory layout that the module's own result has."""

    form: NormForm
    dtype: torch.dtype
    has_transposed_heads: bool

    def run(self, operators: Operators, module: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        if self.has_transposed_heads:
            inputs = [tensor.transpose(1, 2) for tensor in inputs]
        x, *gate = inputs
        if x.dtype is not self.dtype:
            x = x.to(torch.promote_types(x.dtype, self.dtype))
        y = self.form.compute(operators, module, x, *gate)
        y = y if y.dtype is self.dtype else y.to(self.dtype)
        return y.transpose(1, 2) if self.has_transposed_heads else y


_plans: dict[Call, tuple[_Plan | None, Guard]] = {}


def is_norm(module: nn.Module) -> bool:
    """Whether it computes one of our norms in some usual call."""
    kind = type(module)
    is_ours = any(is_own_name(base.__module__) for base in kind.__mro__)
    if is_ours or module._modules or kind.__module__.startswith("torch."):
        return False
    with torch.no_grad(), without_autocast():
        bare = describe("norm", module, (), {}, _ELSEWHERE)
        evaluating = {**dict(bare.attributes), "training": False}
        return _has_plan(bare._replace(attributes=tuple(evaluating.items())))


def _has_plan(bare: Call) -> bool:
    """Try some typical arguments on a description that has none yet."""
    if not epsilons_in(bare):
        return False
    if weights := list(tensors_of(bare).values()):
        dtype, widths = weights[0].dtype, [weights[0].width]
    else:
        guesses = [size for size in sizes_in(bare) if size <= _WIDEST_GUESS]
        dtype, widths = torch.float32, [*guesses, _ANY_WIDTH]
    for width in widths:
        tokens, heads = (
            TensorSpec(dtype, dimensions, width, False, False) for dimensions in (3, 4)
        )
        for args in ((tokens,), (tokens, tokens), (heads,)):
            if _plan_for(bare._replace(args=args)):
                return True
    return False


def norm_forward(kind: type[nn.Module]) -> Callable[..., object]:
    """A `forward` for a subclass of `kind`."""

    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        may_serve = is_plain_inference() and not self.training
        result = _on_our_norm(kind, self, args, kwargs) if may_serve else None
        return kind.forward(self, *args, **kwargs) if result is None else result

    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    return forward


def _on_our_norm(
    kind: type[nn.Module], module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> Tensor | None:
    inputs = _inputs(args, kwargs)
    if not inputs or inputs[0].is_meta:
        return None
    x, *gates = inputs
    for gate in gates:
        if gate.shape != x.shape or not has_kernel(NormBuilder, gated_norm.name, x.device.type):
            return None
    device_type = "cpu" if x.is_cpu else _ELSEWHERE
    plan = _plan_for(describe("norm", module, args, kwargs, device_type, kind=kind))
    return None if plan is None else plan.run(_KERNELS, module, inputs)


def _inputs(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def _plan_for(call: Call) -> _Plan | None:
    known = _plans.get(call)
    if known is None or not known[1].holds():
        found: list[_Plan | None] = []

        def experiment(recording: Recording) -> bool:
            found.append(_choose(call, recording))
            return True

        check = GuardedCheck(experiment, admits_straight_line=True)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        known = _plans[call] = found[0] if check.passed else None, check.guard
    return known[0]


class _Run(NamedTuple):
    """A probe, the inputs that it was given, and its result."""

    probe: nn.Module
    inputs: list[Tensor]
    result: Tensor

    def agrees_with(self, operators: Operators, form: NormForm) -> bool:
        ours = _Plan(form, self.result.dtype, False).run(operators, self.probe, self.inputs)
        # So the tolerance is that of these dtypes.
        coarsest = [tensor.new_zeros(()) for tensor in self.inputs]
        return are_close([ours, *coarsest], [self.result, *coarsest])


def _choose(call: Call, recording: Recording) -> _Plan | None:
    specs = [value for value in call.arguments if isinstance(value, TensorSpec)]
    if UNKNOWN in call.arguments or len(specs) > 2:
        return None
    forms = list(forms_for(call, specs[0].width, is_gated=len(specs) == 2))
    operators = _KERNELS if call.device_type == "cpu" else _REFERENCES
    run = partial(_run_probe, call, recording)
    # An epsilon shows where the mean square is about as small.
    for scale in (1.0, *(eps**0.5 for eps in epsilons_in(call)), _LARGE):
        if forms:
            forms = list(filter(partial(run(scale, torch.float32).agrees_with, operators), forms))
    if not forms or not (own := run(1.0, None)).agrees_with(operators, forms[0]):
        return None
    # It hides NaNs, which the kernel does not.
    if not run(torch.nan, torch.float32).result.isnan().all():
        return None
    transposed = has_transposed_heads(own.result)
    return None if transposed is None else _Plan(forms[0], own.result.dtype, transposed)


def _run_probe(call: Call, recording: Recording, scale: float, dtype: torch.dtype | None) -> _Run:
    """Run a probe with all tensors in `dtype`, or else their own. Raise if it writes to one."""
    random = seeded_randn()
    made: list[Tensor] = []

    def make(spec: TensorSpec) -> Tensor:
        values = random(*spec.trial_shape)
        made.append(spec.laid_out((values + 0.5).to(dtype or spec.dtype)))
        return made[-1]

    def own_code(probe: nn.Module, *args: object, **kwargs: object) -> _Run:
        inputs = _inputs(args, kwargs)
        for tensor in made if scale > 1 else inputs[:1]:
            tensor.mul_(scale)
        before = [tensor.clone() for tensor in made]
        with recording():
            result = probe.forward(*args, **kwargs)
        if type(result) is not Tensor or not all(map(_are_same, made, before)):
            raise ValueError("a norm gives one tensor, and writes to none")
        return _Run(probe, inputs, result)

    return call_on_probe(own_code, call, make, tensors_of(call))


def _are_same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
