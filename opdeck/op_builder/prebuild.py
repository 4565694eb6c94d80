"""Builds opdeck's own CPU kernels, for every instruction-set level, into the ops' folders.

setup.py runs this on the copy of the package that becomes the wheel.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .build import cpp
from .build.isa import all_levels
from .build.recipe import PREBUILT, Recipe
from .contract.kernel import KernelError
from .selection.registry import all_ops


def prebuild() -> None:
    cpp.Cpp().probe()
    # An outside op that happens to be installed is not ours to write into.
    builders = [op for op in all_ops().values() if op.is_built_in()]
    for builder in builders:  # an earlier build's libraries must not reach this wheel
        shutil.rmtree(builder.folder / PREBUILT, ignore_errors=True)
    recipes = [cpp.recipe(builder, level) for builder in builders for level in all_levels()]
    with ThreadPoolExecutor(_compilers_at_once()) as pool:
        for library in pool.map(_build, [recipe for recipe in recipes if recipe.build.sources]):
            print(f"prebuilt {library.parent.name}", flush=True)


def _build(recipe: Recipe) -> Path:
    folder = recipe.builder.folder / PREBUILT / recipe.folder_name
    try:
        library = recipe.build_into(folder.parent)
    except KernelError as error:
        raise KernelError(f"{recipe.builder.NAME} for {recipe.variant}: {error}") from error
    if library.parent != folder:  # the cache falls back on a temporary folder
        raise KernelError(f"{folder} cannot be written")
    for other in set(folder.iterdir()) - {library}:
        other.unlink()
    return library


def _compilers_at_once() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)  # each takes about half a gigabyte


if __name__ == "__main__":
    try:
        prebuild()
    except KernelError as error:
        sys.exit(f"opdeck: {error}")
