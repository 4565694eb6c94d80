"""Derives an operator's registrations with torch from its declaration.

- The fake kernel comes from `outputs`, so tracing rejects the arguments that a real call would.
- The gradient is registered on a second operator, `forward` or `<name>_with_gradient`, which is
  called only when a gradient is needed. An autograd function triples the cost of a small call, even
  one that needs no gradient.
- An operator that mutates arguments gets `<name>_functional`, which writes into copies and returns
  them, for `torch.func.functionalize` and lazy devices. `torch.compile` gets `<name>_in_place`
  instead, from which it can remove the copies again.
- The DTensor strategy is registered only when DTensor is imported, since that import takes longer
  than all of opdeck's.
"""

import re
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from opdeck._utils.devices import is_functionalized
from opdeck._utils.errors import is_interruption
from opdeck._utils.imports import when_imported
from opdeck._utils.schemas import operator_named, written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import (
    FunctionalTensorMode,
    OpOverload,
    is_below_functionalization,
    parse_schema,
    tree_map_only,
    with_aliasing,
)
from opdeck.op_builder.sharding import sharding_rule

from .composite import Composite
from .gradient import add_gradient
from .operator import Function, Operator

_libraries: dict[str, Library] = {}


def define(operator: Operator, namespace: str, run: Function) -> None:
    """Define the operator in torch. `run` takes the calls of every device with no native kernel."""
    library = _libraries.get(namespace) or Library(namespace, "FRAGMENT")
    _libraries[namespace] = library

    def add(suffix: str, function: Function, fake: Function, signature: str = "") -> OpOverload:
        name = operator.name + suffix
        signature = signature or operator.schema.strip().removeprefix(operator.name)
        library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, *operator.tags))
        library.impl(name, _with_defaults(operator, function), "CompositeExplicitAutograd")
        fake = _with_defaults(operator, fake)
        torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
        return operator_named(f"{namespace}::{name}")

    if isinstance(operator, Composite):
        # `dispatch.run` restores aliasing on a lazy device, but a composite does not go through it.
        overload = add("", partial(_on_any_device, run), operator.fake)
        library.impl(operator.name, _with_defaults(operator, run), "CPU")
    else:
        overload = add("", run, operator.fake)
    operator.bind(overload)
    sharded = [overload]
    if operator.backward:
        if operator.forward:
            differentiable = operator.forward.overload
        else:
            differentiable = add("_with_gradient", overload, operator.fake)
            sharded.append(differentiable)
        add_gradient(operator, differentiable, library)
    if operator.writes and all(r.type.kind() == "TensorType" for r in overload._schema.returns):
        _add_functional_form(operator, add, library)
    if operator.sharding:
        when_imported("torch.distributed.tensor", partial(_add_rule, operator.sharding, sharded))


def _with_defaults(operator: Operator, function: Function) -> Function:
    """The dispatcher leaves out the last arguments of a call if they equal their defaults."""
    arguments = parse_schema(operator.schema).arguments
    if not any(argument.has_default_value() for argument in arguments):
        return function
    defaults = [argument.default_value for argument in arguments]
    return lambda *args: function(*args, *defaults[len(args) :])


def _on_any_device(run: Function, *args: Any) -> Any:
    if is_below_functionalization() and any(is_functionalized(t.device) for t in tensors_in(args)):
        return with_aliasing(run, *args)
    return run(*args)


def _add_rule(rule: Function, overloads: list[OpOverload]) -> None:
    try:
        sharding_rule(*overloads)(rule)
    except Exception as error:  # it runs inside someone else's import of DTensor
        if is_interruption(error):
            raise
        warnings.warn(f"{overloads[0]} cannot take DTensors: {error!r}", stacklevel=2)


def _add_functional_form(operator: Operator, add: Function, library: Library) -> None:
    """Give lazy devices and `torch.func.functionalize` a variant that writes into copies."""
    overload, count = operator.overload, operator.result_count
    if any(result.alias_info for result in overload._schema.returns) or "." in operator.name:
        return

    def on_copies(function: Function, *args: Any, **kwargs: Any) -> list[Tensor]:
        written = written_tensors(overload, args, kwargs)
        copies = {id(tensor): tensor.clone() for tensor in written}
        args, kwargs = tree_map_only(Tensor, lambda t: copies.get(id(t), t), (args, kwargs))
        return tensors_in(function(*args, **kwargs)) + [copies[id(t)] for t in written]

    def functionalized(*args: Any, **kwargs: Any) -> Any:
        values = functional(*args, **kwargs)
        written = written_tensors(overload, args, kwargs)
        for tensor, value in zip(written, values[count:], strict=True):
            tensor.copy_(value)
        if count == 0:
            return None
        return values[0] if count == 1 else tuple(values[:count])

    inputs = re.sub(r"\(\w*!\)", "", operator.schema.rpartition("->")[0]).strip()
    signature = f"{inputs.removeprefix(operator.name)} -> Tensor[]"
    real, fake = partial(on_copies, overload), partial(on_copies, operator.fake)
    functional = add("_functional", real, fake, signature)
    library.impl(operator.name, functionalized, "Functionalize")

    # Inductor can remove such copies again, but only from an operator with no Functionalize kernel.
    in_place = add("_in_place", overload, operator.fake)

    def when_compiled(mode: Any, _: Any, *call: Any) -> Any:
        return mode.__torch_dispatch__(in_place, *call)

    torch.library.register_torch_dispatch(
        overload, FunctionalTensorMode, when_compiled, lib=library
    )
