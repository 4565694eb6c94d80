"""Compares an operator's `backward` with autograd's gradient of its reference, in float64.

`backward` runs on the kernel under test, with random, strided output gradients (cotangents). A
gradient may be off by 16 ULPs of the sample's coarsest dtype, or by 8e-5 in fp32, relative to its
row. At a point that is not differentiable, either one-sided derivative passes.

A sample is skipped if its results are not finite, or if the reference or `backward` draws random
numbers. So is an argument whose true gradient is zero everywhere, as for `round`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdeck._utils.errors import is_interruption
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, tree_map_only
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.gradient import GradientError, gradients_of
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.operator import Function, Operator
from opdeck.op_builder.contract.sample import Sample

from .arguments import Arguments, copy_arguments, device_for, named_tensors
from .comparison import require_close, require_equal
from .failures import Mismatch, require, showing, type_and_shape
from .randomness import rng_states
from .results import check_sample
from .tolerance import FP32_RTOL, Tolerance, ToleranceRule

# A backward pass has several steps, each of which rounds. The kernels that it calls are checked
# more tightly by their own samples.
_ROUNDINGS = 16


def check_gradients(
    builder: Declaration, kernel: Kernel, sample: Sample, *, in_subsets: bool = True
) -> set[str]:
    """Returns the names of the arguments whose gradients could be compared.

    `in_subsets` also asks for each gradient alone, and from each result alone.
    """
    operator = builder.kernel_operators[sample.operator]
    check = GradientCheck(builder, kernel, sample, device_for(builder, kernel, sample))
    if operator.forward:
        _check_forward(builder, kernel, sample, operator.forward)
    names = differentiable(operator, sample.args)
    compared = check.run(names)
    if in_subsets and len(names) > 1:
        for name in sorted(names):
            check.run({name})
    if in_subsets and operator.result_count > 1:
        for index in range(operator.result_count):
            check.run(names, only_result=index)
    return compared


def _check_forward(builder: Declaration, kernel: Kernel, sample: Sample, forward: Operator) -> None:
    """`forward` runs when a gradient is needed, so its first results must be the operator's own."""
    count = builder.kernel_operators[sample.operator].result_count
    function = kernel.functions.get(forward.name, forward.on_reference)
    functions = {sample.operator: lambda *args: _each_result(forward, function(*args))[:count]}
    owner = kernel.operators.get(forward.name, kernel.name)
    label = f"{sample.label or 'a sample'}, through {forward.name}"
    check_sample(builder, Kernel(owner, functions), replace(sample, label=label))


class _Routed(TorchFunctionMode):
    """Sends the op's operators to one kernel, and those that it lacks to their references."""

    def __init__(self, builder: Declaration, kernel: Kernel) -> None:
        super().__init__()
        self._routes: dict[Function, Function] = {
            operator.overload: kernel.functions.get(name, operator.on_reference)
            for name, operator in builder.kernel_operators.items()
        }

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> Any:
        return self._routes.get(func, func)(*args, **(kwargs or {}))


class GradientCheck:
    """One sample's gradients, by `backward` and by autograd."""

    def __init__(
        self, builder: Declaration, kernel: Kernel, sample: Sample, device: str, rtol: float = 0.0
    ) -> None:
        self._operator = builder.kernel_operators[sample.operator]
        self._routed, self._sample, self._device = _Routed(builder, kernel), sample, device
        self.autograd_error: RuntimeError | None = None
        self._rng_states = rng_states(torch.device(device))
        with torch.no_grad():
            results, again = (
                self._operator.reference(*copy_arguments(sample.args)) for _ in range(2)
            )
        # The gradient of an infinite, NaN or random result is not well defined.
        pairs = zip(tensors_in(results), tensors_in(again), strict=True)
        self._is_comparable = all(a.isfinite().all() and torch.equal(a, b) for a, b in pairs)
        self._results = _each_result(self._operator, results)
        floats = [t for t in tensors_in([sample.args, self._results]) if t.is_floating_point()]
        eps = max([FP32_RTOL / 2, *(torch.finfo(t.dtype).eps for t in floats)])
        self._rule = ToleranceRule(max(rtol, _ROUNDINGS * eps), is_gradient=True)
        self._generator = torch.Generator().manual_seed(0)

    def run(self, needs: set[str], only_result: int | None = None) -> set[str]:
        """Compare the gradients of `needs`, and return the names of those that were compared."""
        operator, sample = self._operator, self._sample
        grads = tuple(
            tree_map_only(Tensor, self._cotangent, result) if only_result in (None, index) else None
            for index, result in enumerate(self._results)
        )
        if not (needs and tensors_in(grads) and self._is_comparable) or self._has_used_rng():
            return set()
        with showing(operator, sample):
            actual = self._by_backward(needs, grads)
        if self._has_used_rng():
            return set()
        reference = partial(_by_autograd, operator, needs)
        try:
            expected = reference(copy_arguments((sample.args, grads), floats=torch.float64))
        except RuntimeError as error:  # autograd cannot follow every reference
            if is_interruption(error):
                raise
            self.autograd_error = error
            return set()
        tolerance = Tolerance(self._rule, reference, (sample.args, grads), expected)
        asked = f"asked for {', '.join(sorted(needs))}"
        if only_result is not None:
            asked += f", from result {only_result} alone"

        compared = set()
        leaves = zip(_leaves(operator, sample.args, needs), expected, strict=True)
        for index, ((name, label, _), exact) in enumerate(leaves):
            # Where the true gradient is zero, `backward` may give a straight-through estimate.
            if exact.count_nonzero():
                # Autograd gives NaN for a branch that `where` does not take.
                value = torch.where(exact.isfinite(), exact, actual[index])
                tolerances = tolerance.widening(index, actual[index].dtype)
                subject = f"the gradient of {label} ({asked})"
                with showing(operator, sample):
                    require_close(subject, actual[index], value, tolerances)
                compared.add(name)
        return compared

    def _has_used_rng(self) -> bool:
        """Whether the reference or `backward` has used random numbers."""
        now = rng_states(torch.device(self._device))
        return not all(map(torch.equal, now, self._rng_states))

    def _cotangent(self, result: Tensor) -> Tensor | None:
        """A random gradient for a result. It is not contiguous, as autograd's often are not."""
        if not result.is_floating_point():
            return None
        values = torch.randn(*result.shape, 2, generator=self._generator, dtype=torch.float32)
        return values.to(result.dtype)[..., 0]

    def _by_backward(self, needs: set[str], grads: Arguments) -> list[Tensor]:
        operator, forward = self._operator, self._operator.forward or self._operator
        args, given = copy_arguments((self._sample.args, grads), self._device)
        with torch.no_grad(), self._routed:
            names = [*operator.argument_types, *forward.result_names]
            results = _each_result(forward, forward.overload(*args))
            values = dict(zip(names, (*args, *results), strict=True))
            unsaved = set(operator.savable) - set(operator.saved)
            values = {name: value for name, value in values.items() if name not in unsaved}
            try:
                found = gradients_of(operator, values, set(needs), given)
            except GradientError as error:
                raise Mismatch(str(error)) from None
        for after, before in zip(tensors_in(given), tensors_in(grads), strict=True):
            require_equal("backward's read-only grad", after.cpu(), before)

        gradients = []
        for name, value in zip(operator.argument_types, args, strict=True):
            if name in needs:
                gradients += _normalized_gradient(name, found[name], value)
        return gradients


def _normalized_gradient(name: str, gradient: Any, argument: Tensor | list[Tensor]) -> list[Tensor]:
    """Apply autograd's rules: None is zero, broadcast dimensions are summed, the dtype is cast."""
    if not isinstance(argument, Tensor):
        each = [None] * len(argument) if gradient is None else gradient
        fits = isinstance(each, list) and len(each) == len(argument)
        require(fits, f"the gradient of {name} must be a list of {len(argument)}")
        pairs = zip(each, argument, strict=True)
        return [taken for pair in pairs for taken in _normalized_gradient(name, *pair)]
    if not argument.is_floating_point():
        return []
    if gradient is None:
        return [torch.zeros(argument.shape, dtype=argument.dtype)]
    require(isinstance(gradient, Tensor), f"the gradient of {name} is a {type(gradient).__name__}")
    try:
        return [gradient.to_dense().cpu().sum_to_size(argument.shape).to(argument.dtype)]
    except RuntimeError:
        shapes = f"{type_and_shape(gradient)}, not {type_and_shape(argument)}"
        raise Mismatch(f"the gradient of {name} is {shapes}") from None


def _by_autograd(operator: Operator, needs: set[str], call: Arguments) -> list[Tensor]:
    args, grads = call
    leaves = [tensor.requires_grad_() for _, _, tensor in _leaves(operator, args, needs)]
    with torch.enable_grad():
        total = torch.zeros((), requires_grad=True)
        results = _each_result(operator, operator.reference(*args))
        for result, grad in zip(results, grads, strict=True):
            floats = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
            # `grad` may be None
            for tensor, weights in zip(floats, tensors_in(grad), strict=False):
                total = total + (tensor * weights).sum()
        return list(torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True))


def _leaves(
    operator: Operator, args: Arguments, needs: set[str]
) -> Iterator[tuple[str, str, Tensor]]:
    """Each float tensor in the arguments that `needs` names, as `named_tensors` yields it."""
    for name, label, tensor in named_tensors(operator, args):
        if name in needs and tensor.is_floating_point():
            yield name, label, tensor


def differentiable(operator: Operator, args: Arguments) -> set[str]:
    return {name for name, _, _ in _leaves(operator, args, set(operator.argument_types))}


def _each_result(operator: Operator, results: Any) -> Arguments:
    return (results,) if operator.result_count == 1 else tuple(results)
