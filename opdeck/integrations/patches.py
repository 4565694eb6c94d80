"""Every attribute of another library that opdeck replaces."""

from . import (
    patches_fast_paths,
    patches_models,
    patches_tables,
    patches_tensor_parallel,
    patches_tools,
    patches_training,
    patches_weights,
)

PATCHES = [
    *patches_fast_paths.PATCHES,
    *patches_models.PATCHES,
    *patches_tables.PATCHES,
    *patches_tensor_parallel.PATCHES,
    *patches_tools.PATCHES,
    *patches_training.PATCHES,
    *patches_weights.PATCHES,
]
