"""The `cpp` technology: an op's C++ sources, built for one instruction-set level."""

from collections.abc import Sequence
from pathlib import Path

from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import KernelError
from opdeck.op_builder.contract.technology import Build

from .cxx import find_cxx, find_zig
from .isa import LEVELS, Level, runnable_levels
from .native import STABLE_ABI_FLAG, Native
from .recipe import Recipe
from .systems import HOST, System
from .toolchain import Compiler

# Without contraction, only an explicit fma() fuses, so results do not depend on the optimiser.
CODE_FLAGS = ("-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
_LEVEL_FLAGS = {level.name: level.flags for levels in LEVELS.values() for level in levels}


class Cpp(Native):
    name = "cpp"
    suffixes = (
        *(".cpp", ".cc", ".cxx", ".c++", ".cp", ".CPP", ".C", ".ii"),  # all that g++ takes as C++
        *(".c", ".i", ".S", ".sx", ".s", ".o", ".a", ".so"),
    )
    dispatch_key = "CPU"
    system = HOST
    binary_suffix = HOST.library_suffix
    _other_torch: Path | None = None

    @classmethod
    def cross(cls, system: System, torch_folder: Path) -> "Cpp":
        """Builds for any system with zig, against the `torch` folder of that system's wheel."""
        technology = cls()
        technology.system, technology.binary_suffix = system, system.library_suffix
        technology._other_torch = torch_folder
        return technology

    def variants(self) -> Sequence[str]:
        try:
            return [level.name for level in runnable_levels()]
        except ValueError as error:
            raise KernelError(str(error)) from None

    def find_compiler(self) -> Compiler:
        if folder := self._other_torch:
            # These come first on the command line, so the host's own torch headers are never read.
            return find_zig(self.system, f"-I{folder / 'include'}", f"-L{folder / 'lib'}")
        return find_cxx()

    def compile_flags(self, build: Build) -> Sequence[str]:
        library_flags = (*self.system.library_flags, STABLE_ABI_FLAG)
        return (*CODE_FLAGS, *library_flags, *_LEVEL_FLAGS[build.variant], *build.op.cxx_flags)

    def link_flags(self, build: Build) -> Sequence[str]:
        return ("-ltorch_cpu", *build.op.link_flags)


def recipe(builder: Declaration, level: Level, technology: Cpp | None = None) -> Recipe:
    technology = technology or Cpp()
    return Recipe(technology, builder, level.name, technology.system)
