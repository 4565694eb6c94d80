"""Puts any module on our norms, in the calls for which a trial shows that it computes one.

A name proves nothing, and neither does a class. So a twin of the module runs beside each form that
it might have, on inputs that tell the forms apart.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import are_close
from opdeck._utils.torch_internals import without_autocast
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_own_name
from opdeck.graphs.modes import is_plain_inference
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.norm import NormBuilder, reference
from opdeck.ops.norm.functions import fastest_norm
from opdeck.ops.norm.operators import gated_norm

from .calls import UNKNOWN, Call, TensorSpec, describe, is_transposed, on_twin
from .norm_forms import NormForm, Operators, epsilons_in, forms_for, sizes_in, tensors_of

_KERNELS = Operators(fastest_norm, gated_norm)
_REFERENCES = Operators(reference.norm, reference.gated_norm)
_LARGE = 1e6  # for inputs and weights alike, so that a clamp shows
_ANY_WIDTH, _WIDEST_GUESS = 64, 2**16
_MOST_PLANS = 1024
# Every trial runs on the CPU. One for another device, or for none yet, loads no kernel for that.
_ELSEWHERE = "meta"


class _Plan(NamedTuple):
    """A form, and what later code can notice of its result beside the values."""

    form: NormForm
    dtype: torch.dtype
    is_transposed: bool

    def run(self, operators: Operators, module: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        if self.is_transposed:
            inputs = [tensor.transpose(1, 2) for tensor in inputs]
        x, *gate = inputs
        if x.dtype is not self.dtype:
            x = x.to(torch.promote_types(x.dtype, self.dtype))
        y = self.form.compute(operators, module, x, *gate)
        y = y if y.dtype is self.dtype else y.to(self.dtype)
        return y.transpose(1, 2) if self.is_transposed else y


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
    """For a call with no arguments yet."""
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

        verdict = GuardedCheck(experiment, admits_straight_line=True)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        known = _plans[call] = found[0] if verdict.passed else None, verdict.guard
    return known[0]


class _Run(NamedTuple):
    """A twin, its inputs as it was given them, and its result."""

    twin: nn.Module
    inputs: list[Tensor]
    result: Tensor

    def agrees_with(self, operators: Operators, form: NormForm) -> bool:
        ours = _Plan(form, self.result.dtype, False).run(operators, self.twin, self.inputs)
        coarsest = [tensor.new_zeros(()) for tensor in self.inputs]  # a norm may round to these
        return are_close([ours, *coarsest], [self.result, *coarsest])


def _choose(call: Call, recording: Recording) -> _Plan | None:
    specs = [value for value in call.arguments if isinstance(value, TensorSpec)]
    if UNKNOWN in call.arguments or len(specs) > 2:
        return None
    forms = list(forms_for(call, specs[0].width, is_gated=len(specs) == 2))
    operators = _KERNELS if call.device_type == "cpu" else _REFERENCES
    run = partial(_run_twin, call, recording)
    # An epsilon shows where the mean square is about as small.
    for scale in (1.0, *(eps**0.5 for eps in epsilons_in(call)), _LARGE):
        if forms:
            forms = list(filter(partial(run(scale, torch.float32).agrees_with, operators), forms))
    if not forms or not (own := run(1.0, None)).agrees_with(operators, forms[0]):
        return None
    if not run(torch.nan, torch.float32).result.isnan().all():  # it mends what ours would pass on
        return None
    transposed = is_transposed(own.result)
    return None if transposed is None else _Plan(forms[0], own.result.dtype, transposed)


def _run_twin(call: Call, recording: Recording, scale: float, dtype: torch.dtype | None) -> _Run:
    """With every tensor in `dtype`, or else in the call's own. It raises if the twin writes."""
    generator = torch.Generator().manual_seed(0)
    made: list[Tensor] = []

    def make(spec: TensorSpec) -> Tensor:
        values = torch.randn(
            spec.trial_shape, generator=generator, dtype=torch.float32, device="cpu"
        )
        made.append(spec.laid_out((values + 0.5).to(dtype or spec.dtype)))
        return made[-1]

    def own_code(twin: nn.Module, *args: object, **kwargs: object) -> _Run:
        inputs = _inputs(args, kwargs)
        for tensor in made if scale > 1 else inputs[:1]:
            tensor.mul_(scale)
        before = [tensor.clone() for tensor in made]
        with recording():
            result = twin.forward(*args, **kwargs)
        if type(result) is not Tensor or not all(map(_are_same, made, before)):
            raise ValueError("a norm gives one tensor, and writes to none")
        return _Run(twin, inputs, result)

    return on_twin(own_code, call, make, tensors_of(call))


def _are_same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
