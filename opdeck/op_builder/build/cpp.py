"""The `cpp` technology: an op's C++ sources, built for one instruction-set level."""

from collections.abc import Sequence

from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import KernelError
from opdeck.op_builder.contract.technology import Build

from .isa import LEVELS, Level, runnable_levels
from .native import STABLE_ABI_FLAG, Native
from .recipe import Recipe
from .toolchain import Compiler, find_cxx

# Without contraction, only an explicit fma() fuses, so results do not depend on the optimiser.
CODE_FLAGS = ("-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", STABLE_ABI_FLAG)
_LEVEL_FLAGS = {level.name: level.flags for levels in LEVELS.values() for level in levels}


class Cpp(Native):
    name = "cpp"
    suffixes = (
        *(".cpp", ".cc", ".cxx", ".c++", ".cp", ".CPP", ".C", ".ii"),  # all that g++ takes as C++
        *(".c", ".i", ".S", ".sx", ".s", ".o", ".a", ".so"),
    )
    dispatch_key = "CPU"

    def variants(self) -> Sequence[str]:
        try:
            return [level.name for level in runnable_levels()]
        except ValueError as error:
            raise KernelError(str(error)) from None

    def find_compiler(self) -> Compiler:
        return find_cxx()

    def compile_flags(self, build: Build) -> Sequence[str]:
        return (*CODE_FLAGS, *_LIBRARY_FLAGS, *_LEVEL_FLAGS[build.variant], *build.op.cxx_flags)

    def link_flags(self, build: Build) -> Sequence[str]:
        return ("-ltorch_cpu", *build.op.link_flags)


def recipe(builder: Declaration, level: Level) -> Recipe:
    return Recipe(Cpp(), builder, level.name)
