"""Sharding rules, which let an operator take DTensors.

Give a rule to `Operator(sharding=...)`, or register one for any torch operator with
`sharding_rule`. The operator must return tensors and write into none, and may not take lists of
tensors or keyword-only arguments. Use torch's `register_sharding` for such an operator.

opdeck does not use `register_sharding` itself: its cache confuses calls that differ in a float, a
bool or which optional tensor is absent, and it gathers a dimension that is shorter than the mesh.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import distributed  # `distributed.tensor` is imported by the time that a rule runs

from opdeck._utils.torch_internals import OpOverload, dtensor_strategies

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

    from opdeck._utils.torch_internals import DTensorSpec, OpSchema

__all__ = ["along_rows", "leading_shards", "row_wise", "sharding_rule"]

# The placements of some arguments by name, and of every output.
Placements: TypeAlias = "tuple[Mapping[str, Placement], Placement | Sequence[Placement]]"
_Rule = Callable[[SimpleNamespace], Iterable[Placements]]


def sharding_rule(*operators: OpOverload) -> Callable[[_Rule], _Rule]:
    """A decorator that registers `rule(args)` for these operators. It imports DTensor.

    The rule yields each layout in which the ranks can compute without communication. `args` has the
    call's arguments as attributes, and a tensor there has `shape`, `ndim`, `placements` and `mesh`.

    A layout is `({argument: placement}, [placement of each output])`, for one dimension of the
    mesh. Arguments that it leaves out are replicated. For each dimension of the mesh, the layout
    that redistributes the fewest sharded arguments is chosen. If none matches any argument, all are
    replicated, which is always correct.

    Args:
        *operators: Overloads such as `torch.ops.my_ops.softcap.default`.

    Example::

        def backward_layouts(args):
            from torch.distributed.tensor import Partial  # slow to import

            for rows in leading_shards(args.x):
                yield {"grad": rows, "x": rows}, [rows, Partial()]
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
    """A `Shard` placement for each dimension of the tensor but the last."""
    return [distributed.tensor.Shard(dim) for dim in range(tensor.ndim - 1)]


def along_rows(first: str, *others: str) -> _Rule:
    """The rule for an operator that computes each row independently of the others.

    The named arguments and all outputs may be sharded on any dimension but the last, all on the
    same one. The other arguments are replicated.
    """

    def rule(args: SimpleNamespace) -> Iterable[Placements]:
        for rows in leading_shards(getattr(args, first)):
            yield dict.fromkeys((first, *others), rows), rows

    return rule


def row_wise(operator: OpOverload, first: str, *others: str) -> None:
    """Register the rule `along_rows(first, *others)` for an overload of any torch operator."""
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

    def count_kept(axis: int, layout: Placements) -> int:
        """How many sharded arguments the layout leaves in place, on this dimension of the mesh."""
        current = {name: spec.placements[axis] for name, spec in tensors.items()}
        return sum(not p.is_replicate() and p == current.get(name) for name, p in layout[0].items())

    chosen = [max(layouts, key=partial(count_kept, axis)) for axis in range(mesh.ndim)]
    input_specs = []
    for name, spec in tensors.items():
        placements = tuple(inputs.get(name, Replicate()) for inputs, _ in chosen)
        input_specs.append(DTensorSpec(mesh, placements, spec.tensor_meta))
    by_output = zip(*(results for _, results in chosen), strict=True)
    specs = tuple(DTensorSpec(mesh, placements) for placements in by_output)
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
