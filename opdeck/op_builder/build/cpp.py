"""The `cpp` technology: an op's C++ sources, built for one instruction-set level."""

from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Candidate, KernelError

from .isa import Level, runnable_levels
from .native import STABLE_ABI_FLAG, Recipe
from .toolchain import find_cxx

# Without contraction, only an explicit fma() fuses, so results do not depend on the optimiser.
CODE_FLAGS = ("-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", STABLE_ABI_FLAG)


def recipe(builder: Declaration, level: Level) -> Recipe | None:
    """None if the op has no C++ sources."""
    sources = tuple(builder.folder / name for name in builder.sources if not name.endswith(".cu"))
    if not sources:
        return None
    flags = (*CODE_FLAGS, *_LIBRARY_FLAGS, *level.flags, *builder.cxx_flags)
    link_flags = ("-ltorch_cpu", *builder.link_flags)
    return Recipe(builder, "cpp", level.name, "CPU", sources, flags, link_flags, find_cxx)


def candidates(builder: Declaration) -> list[Candidate]:
    try:
        levels = runnable_levels()
    except ValueError as error:
        raise KernelError(str(error)) from None
    recipes = (recipe(builder, level) for level in levels)
    return [found.candidate() for found in recipes if found]
