"""Builds opdeck's own CPU kernels, for every instruction-set level, into the ops' folders.

setup.py runs this on the copy of the package that becomes the wheel.
"""

import functools
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opdeck._utils.settings import choice, setting

from .build import cache, cpp
from .build.isa import Level, all_levels
from .build.recipe import PREBUILT, Recipe
from .build.systems import WHEEL_SYSTEMS, System
from .contract.kernel import KernelError
from .selection.registry import all_ops


def prebuild() -> None:
    technology = _technology()
    technology.probe()
    levels = _levels(technology.system)
    # Never write into the folder of a plugin's op that happens to be installed.
    builders = [op for op in all_ops().values() if op.is_built_in()]
    for builder in builders:  # an earlier build's libraries must not reach this wheel
        shutil.rmtree(builder.folder / PREBUILT, ignore_errors=True)
    recipes = [cpp.recipe(builder, level, technology) for builder in builders for level in levels]
    with (
        tempfile.TemporaryDirectory(prefix="opdeck-") as scratch,
        ThreadPoolExecutor(_compilers_at_once()) as pool,
    ):
        # Only a cross-build may reuse cached libraries, since its cache key includes the oldest
        # supported OS release. A system compiler takes that from settings that are not in the key,
        # such as MACOSX_DEPLOYMENT_TARGET.
        root = cache.cache_root() if setting("OPDECK_BUILD_FOR") else Path(scratch)
        build = functools.partial(_build, root=root)
        for library in pool.map(build, [recipe for recipe in recipes if recipe.build.sources]):
            print(f"prebuilt {library.parent.name}", flush=True)


def _technology() -> cpp.Cpp:
    if not (tag := choice("OPDECK_BUILD_FOR", list(WHEEL_SYSTEMS))):
        return cpp.Cpp()
    folder = Path(os.environ.get("OPDECK_BUILD_TORCH", ""))
    if not (folder.is_absolute() and any(folder.glob("lib/*torch_cpu.*"))):
        raise KernelError(
            f"OPDECK_BUILD_FOR={tag} needs OPDECK_BUILD_TORCH, the absolute path of the `torch` "
            f"folder from that system's wheel"
        )
    return cpp.Cpp.cross(WHEEL_SYSTEMS[tag], folder)


def _levels(system: System) -> list[Level]:
    levels = {level.name: level for level in all_levels(system)}
    names = re.findall(r"[^,\s]+", setting("OPDECK_BUILD_LEVELS")) or list(levels)
    for name in names:
        if name not in levels:
            raise KernelError(
                f"OPDECK_BUILD_LEVELS holds {name!r}, not one of: {', '.join(levels)}"
            )
    return [level for name, level in levels.items() if name in names]


def _build(recipe: Recipe, root: Path) -> Path:
    folder = recipe.builder.folder / PREBUILT / recipe.folder_name
    try:
        library = recipe.build_into(root)
        folder.mkdir(parents=True)
        return Path(shutil.copy(library, folder))
    except (KernelError, OSError) as error:
        raise KernelError(f"{recipe.builder.NAME} for {recipe.variant}: {error}") from error


def _compilers_at_once() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)  # each takes about half a gigabyte


if __name__ == "__main__":
    try:
        prebuild()
    except (KernelError, ValueError) as error:
        sys.exit(f"opdeck: {error}")
