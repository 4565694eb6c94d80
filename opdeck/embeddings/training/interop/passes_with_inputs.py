"""Serves `autograd.grad` and `backward(inputs=)` when a table is among the inputs.

An edge in autograd's graph costs about 3 µs a step, which for many tables is as much as a small
step itself. So a lookup has one edge, to `updates`, and autograd would not run it for a table.
autograd has no hook that sees a pass's inputs, so its entry is wrapped.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge

from opdeck._utils.torch_internals import PassWithInputs, disable_dynamo, wrap_passes_with_inputs
from opdeck.embeddings.training.backward_pass import Asked, Tables, current_pass, root_nodes
from opdeck.embeddings.training.table_watcher import owners_of

_Gradients = tuple[Tensor | None, ...]


def watch_passes_with_inputs() -> None:
    wrap_passes_with_inputs(disable_dynamo(_names_a_table), _run_through_lookups)


def _names_a_table(inputs: Sequence[object]) -> bool:
    return bool(owners_of(map(_leaf_of, inputs)))


def _run_through_lookups(
    run: Callable[[Sequence[object], bool], _Gradients], call: PassWithInputs
) -> _Gradients:
    """Adds `updates` to the inputs, and tells the lookups which tables the pass is for."""
    leaves = [_leaf_of(each) for each in call.inputs]
    owners = owners_of(leaves)
    asked: dict[Tables, Asked] = {
        module: Asked(numbers, call.is_accumulated, call.creates_graph)
        for module, numbers in owners.items()
    }
    anchors = [module.updates for module in owners if module.updates.requires_grad]

    def tell_the_pass(_: object) -> None:
        current_pass().asked = asked

    handles = [root.register_prehook(tell_the_pass) for root in root_nodes(call.outputs)]
    try:
        results = run((*call.inputs, *anchors), True)
    finally:
        for handle in handles:
            handle.remove()
    if call.is_accumulated:
        return results

    totals = dict(zip(map(id, leaves), results, strict=False))
    for own in asked.values():
        for table, more in own.gradients:
            total = totals[id(table)]
            totals[id(table)] = more if total is None else total + more
    if not call.allows_unused and any(total is None for total in totals.values()):
        raise RuntimeError(
            "one of the differentiated tensors was not used in the graph: set allow_unused=True "
            "if that is intended"
        )
    return tuple(totals[id(leaf)] for leaf in leaves)


def _leaf_of(given: object) -> object:
    """An input may be a parameter's `GradientEdge`."""
    return getattr(given.node, "variable", given) if isinstance(given, GradientEdge) else given
