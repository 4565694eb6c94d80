"""Registers an operator's `backward` with autograd."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import OpOverload, below_autograd

from .operator import Operator


def add_gradient(operator: Operator, twin: OpOverload, library: Library) -> None:
    arguments = list(operator.argument_types)
    plain = (operator.forward or operator).overload
    names = arguments + [result.name for result in twin._schema.returns]
    tensors = [name for name, kind in operator.argument_types.items() if "Tensor" in kind]
    saves = tensors if operator.saves is None else operator.saves

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = tensors_in(output)
        values = dict(zip(names, (*inputs, *results), strict=True))
        ctx.save_for_backward(*(values[name] for name in saves))
        ctx.others = {name: values[name] for name in arguments if name not in tensors}
        ctx.mark_non_differentiable(*results[operator.result_count :])
        ctx.set_materialize_grads(False)

    def forward(ctx: Any, *args: Any) -> Any:
        with below_autograd():
            save(ctx, args, output := plain(*args))
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = {n for n, needed in zip(arguments, ctx.needs_input_grad, strict=True) if needed}
        saved = dict(zip(saves, ctx.saved_tensors, strict=True))
        call = SimpleNamespace(**saved, **ctx.others, needs=needs)
        found = {}
        if operator.backward and tensors_in(grads):
            found = operator.backward(call, *grads[: operator.result_count])
        return tuple(found.get(name) if name in needs else None for name in arguments)

    torch.library.register_autograd(twin, backward, setup_context=save, lib=library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.name, (torch.autograd.Function,), methods)
    operator.with_gradient = (function.apply, twin)
