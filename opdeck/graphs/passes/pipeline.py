"""The passes, in their order. Each leaves every bit of the results as it was."""

from collections.abc import Callable

from .dataflow import Dataflow
from .feed_forward import fuse_feed_forward
from .gates import fuse_gates
from .low_rank import fuse_adapters
from .projections import join_projections
from .redundancy import drop_dead_steps, drop_repeated_steps, update_in_place
from .residuals import fuse_residual_norms
from .rotations import fuse_rotations

_PASSES: tuple[Callable[[Dataflow], None], ...] = (
    drop_dead_steps,
    drop_repeated_steps,
    update_in_place,
    join_projections,
    fuse_adapters,
    fuse_rotations,
    fuse_gates,
    fuse_feed_forward,
    fuse_residual_norms,
)


def optimize(graph: Dataflow) -> None:
    for rewrite in _PASSES:
        rewrite(graph)
