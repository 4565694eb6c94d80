"""How OpenCL C is compiled and loaded. opdeck does the caching and the checking."""

import importlib
from functools import partial

from opdeck.op_builder import KernelError, Technology

from .runtime import Program, compile_source, device


class OpenCL(Technology):
    """Each op has OpenCL C sources, and a Python module with a launcher for each operator.

    This package has both for two of opdeck's ops. Any other op lists `.cl` files in its `sources`,
    and puts the launchers in its `opencl_kernel.py`.
    """

    name = "opencl"
    suffixes = (".cl",)
    sources = {"norm": ("norm.cl",), "activation": ("activation.cl",)}  # noqa: RUF012
    include_dirs = ("include",)

    def probe(self):
        device()

    def variants(self):
        return [device().name]

    def compiler(self):
        return [device().platform.version, device().driver_version]

    def flags(self, build):
        return ["-cl-std=CL1.2"]

    def compile(self, build, output):
        folders = [*dict.fromkeys(source.parent for source in build.sources), *build.include_dirs]
        options = [*self.flags(build), *(f'-I "{folder}"' for folder in folders)]
        # With #line, the compiler's errors name the file.
        parts = [f'#line 1 "{path.name}"\n{path.read_text("utf-8")}' for path in build.sources]
        output.write_bytes(compile_source("\n".join(parts), options))

    def load(self, build, binary):
        program = Program(binary.read_bytes())
        return {name: partial(launch, program) for name, launch in self._launchers(build).items()}

    def operators(self, build):
        return self._launchers(build)

    def _launchers(self, build):
        op = build.op
        name = f"{__package__}.{op.NAME}" if op.NAME in self.sources else op.kernel_module("opencl")
        if name is None:
            raise KernelError(f"{op.package} has OpenCL sources, but no opencl_kernel.py")
        functions = vars(importlib.import_module(name))
        return {name: functions[name] for name in op.kernel_operators if name in functions}
