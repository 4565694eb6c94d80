"""Calls an operator's `backward`, and registers it with autograd."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from opdeck._utils.tensors import tensors_in
from opdeck._utils.text import unknown
from opdeck._utils.torch_internals import OpOverload, any_requires_grad, below_autograd

from .operator import Operator


class GradientError(RuntimeError):
    """An operator's `backward` is wrong."""


def gradients_of(
    operator: Operator, values: dict[str, Any], needs: set[str], grads: Sequence[Any]
) -> Mapping[str, Any]:
    """Call `backward`, and check that it returns a gradient for every name in `needs`.

    `values` become the attributes of its `call` argument.
    """
    assert operator.backward
    call = SimpleNamespace(**values, needs=needs)
    try:
        found = operator.backward(call, *grads)
    except AttributeError as error:
        if error.obj is not call or not error.name:
            raise
        if error.name in operator.savable:
            problem = f"{error.name!r}, which is not in its `saves`"
        else:
            problem = unknown(error.name, "attribute of `call`", vars(call))
        raise GradientError(f"{operator.name}'s backward reads {problem}") from error
    # `dict` is tested first, since that is far faster than the test for `Mapping`.
    if not isinstance(found, dict) and not isinstance(found, Mapping):
        kind = type(found).__name__
        raise GradientError(f"{operator.name}'s backward must return a dict by name, not a {kind}")
    if missing := needs - found.keys():
        problem = f"{operator.name}'s backward gives no gradient for {min(missing)!r}"
        if misspelt := [key for key in found if key not in operator.argument_types]:
            suggestion = unknown(misspelt[0], "argument", operator.argument_types)
            raise GradientError(f"{problem}, and one for {suggestion}")
        # Otherwise the argument may affect only a result that the loss does not use.
        if all(grad is not None for grad in grads):
            raise GradientError(f"{problem}. If frozen, give None and detach it in `reference`")
        return {**dict.fromkeys(missing), **found}
    return found


def add_gradient(operator: Operator, differentiable: OpOverload, library: Library) -> None:
    """Register `backward` on `differentiable`, and build the autograd function for eager mode."""
    arguments = list(operator.argument_types)
    others = [name for name in arguments if name not in operator.savable]
    plain = (operator.forward or operator).overload
    names = arguments + (operator.forward or operator).result_names
    saves, count = operator.saved, operator.result_count
    has_lists = "Tensor[]" in str(differentiable._schema)
    checked_needs: set[tuple[bool, ...]] = set()

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if operator.check_backward and ctx.needs_input_grad not in checked_needs:
            pairs = zip(arguments, inputs, strict=True)
            needs = {name for name, value in pairs if any_requires_grad(value)}
            if operator.check_backward(needs, tensors_in(inputs)[0]):
                checked_needs.add(ctx.needs_input_grad)
        results = output if isinstance(output, tuple) else (output,)
        values = dict(zip(names, (*inputs, *results), strict=True))
        kept = [values[name] for name in saves]
        if has_lists:
            ctx.lengths = [len(value) if isinstance(value, list) else None for value in kept]
            kept = [t for value in kept for t in (value if isinstance(value, list) else [value])]
        ctx.save_for_backward(*kept)
        ctx.others = {name: values[name] for name in others}
        ctx.mark_non_differentiable(*results[count:])
        ctx.set_materialize_grads(False)

    def forward(ctx: Any, *args: Any) -> Any:
        with below_autograd():
            save(ctx, args, output := plain(*args))
        return output

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # The dispatcher leaves out the last arguments of a call if they equal their defaults.
        flags = dict(zip(arguments, ctx.needs_input_grad, strict=False))
        needs = {n for n, flag in flags.items() if (any(flag) if type(flag) is list else flag)}
        kept = _regrouped(ctx.saved_tensors, ctx.lengths) if has_lists else ctx.saved_tensors
        # Autograd expects one gradient for each argument, and a list for a list of tensors.
        given = {n: [None] * len(f) if type(f) is list else None for n, f in flags.items()}
        if tensors_in(grads):
            values = dict(zip(saves, kept, strict=True), **ctx.others)
            found = gradients_of(operator, values, needs, grads[:count])
            for name in needs:
                if found[name] is not None:
                    given[name] = found[name]
        return tuple(given.values())

    torch.library.register_autograd(differentiable, backward, setup_context=save, lib=library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.name, (torch.autograd.Function,), methods)
    # An autograd function does not see tensors inside a list, so such an operator goes through the
    # dispatcher in eager mode too.
    operator.with_gradient = (differentiable if has_lists else function.apply, differentiable)


def _regrouped(tensors: Sequence[Tensor], lengths: Sequence[int | None]) -> list[object]:
    """Restore the lists that `save` flattened. A length of `None` stands for a single tensor."""
    rest = iter(tensors)
    return [next(rest) if n is None else [next(rest) for _ in range(n)] for n in lengths]
