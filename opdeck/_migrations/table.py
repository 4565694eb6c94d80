"""Each name in a pickle of an earlier release, and what takes its place."""

from . import (
    rows_core,
    rows_fast_paths,
    rows_models,
    rows_ops,
    rows_parallel,
    rows_tables,
    rows_tools,
    rows_weights,
)

PICKLED_NAMES = {
    **rows_core.ROWS,
    **rows_fast_paths.ROWS,
    **rows_models.ROWS,
    **rows_ops.ROWS,
    **rows_parallel.ROWS,
    **rows_tables.ROWS,
    **rows_tools.ROWS,
    **rows_weights.ROWS,
}
