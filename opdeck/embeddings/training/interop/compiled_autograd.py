"""Compiled autograd runs no callback when a pass ends, so a pass that reaches tables is eager."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge

from opdeck._utils.torch_internals import disable_dynamo
from opdeck.embeddings.training.backward_pass import root_nodes
from opdeck.embeddings.training.table_watcher import fused_modules


@disable_dynamo
def reaches_tables(outputs: Sequence[Tensor | GradientEdge]) -> bool:
    leaves = {id(leaf) for each in fused_modules() for leaf in (each.updates, *each._tables())}
    pending = root_nodes(outputs)
    seen = set(pending)
    while leaves and pending:
        node = pending.pop()
        if id(getattr(node, "variable", None)) in leaves:
            return True
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        pending += following
    return False
