"""Declaring how an operator takes DTensors.

torch's `register_sharding` is not used: its cache confuses calls that differ in a float, a bool or
which optional tensor is absent, and it gathers a dimension that is shorter than the mesh.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import distributed  # its `tensor` is there by the time that a rule runs

from opdeck._utils.torch_internals import OpOverload, dtensor_strategies

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

    from opdeck._utils.torch_internals import DTensorSpec, OpSchema

__all__ = ["along_rows", "leading_shards", "row_wise", "sharding_rule"]

# The placements of some arguments by name, and of every output.
Placements: TypeAlias = "tuple[Mapping[str, Placement], Placement | Sequence[Placement]]"
_Rule = Callable[[SimpleNamespace], Iterable[Placements]]


def sharding_rule(*operators: OpOverload) -> Callable[[_Rule], _Rule]:
    """Decorates `rule(args)`, which yields each layout in which ranks can work on their own.

    `args` has the call's arguments as attributes; a tensor has `shape`, `ndim`, `placements` and
    `mesh`. A layout is `({argument: placement}, [placement of each output])`, and the arguments
    that it leaves out are replicated. Along each dimension of the mesh, the layout that leaves the
    most arguments as they are is taken. If none fits any argument, all are replicated.
    """
    types, register_strategy = dtensor_strategies()

    def register(rule: _Rule) -> _Rule:
        for operator in operators:
            _check_supported(operator)
            strategy = partial(_strategy, rule, types)
            register_strategy(operator, strategy, types.RuntimeSchemaInfo(static_argnum=0))
        return rule

    return register


def leading_shards(tensor: "DTensor | DTensorSpec") -> "list[Placement]":
    """A `Shard` for each dimension but the last."""
    return [distributed.tensor.Shard(dim) for dim in range(tensor.ndim - 1)]


def along_rows(first: str, *others: str) -> _Rule:
    """The rule that the named arguments and all outputs share leading dimensions of independent
    rows. The other arguments are replicated."""
    return lambda args: (
        (dict.fromkeys((first, *others), rows), rows)
        for rows in leading_shards(getattr(args, first))
    )


def row_wise(operator: OpOverload, first: str, *others: str) -> None:
    """Gives a torch operator the rule `along_rows(first, *others)`."""
    _check_names(operator, (first, *others))
    sharding_rule(operator)(along_rows(first, *others))


def _strategy(rule: _Rule, types: ModuleType, call: "OpSchema") -> Any:
    Replicate = distributed.tensor.Replicate
    DTensorSpec, OpStrategy = types.DTensorSpec, types.OpStrategy
    operator = call.op
    names = [argument.name for argument in operator._schema.arguments]
    values = {argument.name: argument.default_value for argument in operator._schema.arguments}
    for name, value in zip(names, call.args_schema, strict=False):
        values[name] = value.strategies[0].output_spec if isinstance(value, OpStrategy) else value
    tensors = {name: value for name, value in values.items() if isinstance(value, DTensorSpec)}
    mesh = next(iter(tensors.values())).mesh
    if any(spec.mesh != mesh for spec in tensors.values()):
        raise ValueError(f"{operator} needs all its DTensors on one device mesh")

    offered: list[Placements] = [({}, Replicate()), *rule(SimpleNamespace(**values))]
    outputs = len(operator._schema.returns)
    layouts = [
        (inputs, results if isinstance(results, Sequence) else [results] * outputs)
        for inputs, results in offered
    ]
    for inputs, results in layouts:
        _check_names(operator, inputs)
        if len(results) != outputs:
            raise ValueError(f"{operator} has {outputs} outputs, but its rule gives {len(results)}")

    def kept(axis: int, layout: Placements) -> int:
        now = {name: spec.placements[axis] for name, spec in tensors.items()}
        return sum(not p.is_replicate() and p == now.get(name) for name, p in layout[0].items())

    chosen = [max(layouts, key=partial(kept, axis)) for axis in range(mesh.ndim)]
    input_specs = [
        DTensorSpec(mesh, tuple(i.get(name, Replicate()) for i, _ in chosen), spec.tensor_meta)
        for name, spec in tensors.items()
    ]
    specs = tuple(DTensorSpec(mesh, tuple(o[n] for _, o in chosen)) for n in range(outputs))
    return OpStrategy([types.OpSpec(specs if outputs > 1 else specs[0], input_specs)])


def _check_supported(operator: OpOverload) -> None:
    if not isinstance(operator, OpOverload):
        raise TypeError(f"a rule is for an overload like torch.ops.x.y.default, not {operator!r}")
    schema = operator._schema
    if (
        schema.is_mutable
        or {str(result.type) for result in schema.returns} != {"Tensor"}
        or any(a.kwarg_only or "List[Tensor" in str(a.type) for a in schema.arguments)
    ):
        raise TypeError(
            f"{operator} cannot have a rule: it must return tensors, write into none, and take "
            "neither lists of tensors nor keyword-only arguments"
        )


def _check_names(operator: OpOverload, names: Iterable[str]) -> None:
    if unknown := set(names) - {argument.name for argument in operator._schema.arguments}:
        raise ValueError(f"{operator} has no argument {min(unknown)!r}")
