"""Supports `autograd.grad` and `backward(inputs=)` when a table is among the inputs.

A lookup's only edge in autograd's graph leads to `updates`, so autograd would skip the lookup in a
pass that asks only for a table's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from opdeck._utils.torch_internals import disable_dynamo
from opdeck.embeddings.training.backward_pass import TableInputs, current_pass, root_nodes
from opdeck.embeddings.training.table_watcher import owners_of

Gradients = tuple[Tensor | None, ...]
Engine = Callable[..., Gradients]


class EngineCall(NamedTuple):
    """The arguments of autograd's engine, by its own names."""

    tensors: Sequence[Tensor | GradientEdge]
    grad_tensors: Gradients
    keep_graph: bool
    create_graph: bool
    inputs: Sequence[Tensor | GradientEdge]
    allow_unreachable: bool
    accumulate_grad: bool
    options: dict[str, object]  # any further keywords, which are passed on

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> "EngineCall":
        known = {name: value for name, value in kwargs.items() if name in cls._fields}
        options = {name: value for name, value in kwargs.items() if name not in known}
        known["options"] = options
        return cls(*args, **known)

    def run(self, engine: Engine) -> Gradients:
        *args, accumulate_grad, options = self
        return engine(*args, accumulate_grad=accumulate_grad, **options)


@disable_dynamo
def includes_a_table(inputs: Sequence[Tensor | GradientEdge]) -> bool:
    return bool(owners_of(map(_leaf_of, inputs)))


def run_through_lookups(engine: Engine, call: EngineCall) -> Gradients:
    """Adds `updates` to the inputs, and tells the lookups which tables the pass is for."""
    leaves = [_leaf_of(each) for each in call.inputs]
    table_inputs = {
        module: TableInputs(numbers, call.accumulate_grad, call.create_graph)
        for module, numbers in owners_of(leaves).items()
    }
    anchors = [module.updates for module in table_inputs if module.updates.requires_grad]

    def set_pass_inputs(_: Gradients) -> None:
        current_pass().inputs = table_inputs

    handles = [root.register_prehook(set_pass_inputs) for root in root_nodes(call.tensors)]
    try:
        widened = call._replace(inputs=(*call.inputs, *anchors), allow_unreachable=True)
        results = widened.run(engine)
    finally:
        for handle in handles:
            handle.remove()
    if call.accumulate_grad:
        return results

    totals = dict(zip(map(id, leaves), results, strict=False))
    for own in table_inputs.values():
        for table, more in own.gradients:
            total = totals[id(table)]
            totals[id(table)] = more if total is None else total + more
    if not call.allow_unreachable and any(total is None for total in totals.values()):
        raise RuntimeError(
            "one of the differentiated tensors was not used in the graph: set allow_unused=True "
            "if that is intended"
        )
    return tuple(totals[id(leaf)] for leaf in leaves)


def _leaf_of(given: Tensor | GradientEdge) -> Tensor | GradientEdge:
    """An input may be a parameter's `GradientEdge`."""
    return getattr(given.node, "variable", given) if isinstance(given, GradientEdge) else given
