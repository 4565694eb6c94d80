"""Adds one thing to pyproject.toml: OPDECK_BUILD_OPS=1 prebuilds the CPU kernels into the wheel."""

import os
import subprocess
import sys

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BinaryDistribution(Distribution):
    """Gets a platform tag, and a build folder that the plain wheel does not share."""

    def has_ext_modules(self) -> bool:
        return True


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        root = os.path.abspath("." if self.editable_mode else self.build_lib)
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-B", "-m", "opdeck.op_builder.prebuild"]
        if subprocess.call(command, cwd=root, env={**os.environ, "PYTHONPATH": path}):
            sys.exit(
                "OPDECK_BUILD_OPS=1, but the kernels were not built (see above). That needs a C++ "
                "compiler and, in the build environment, " + ", ".join(PREBUILD_REQUIRES)
            )


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        platform = OTHER_SYSTEM or super().get_tag()[2]
        return "py3", "none", platform  # the kernels do not link against Python


OTHER_SYSTEM = os.environ.get("OPDECK_BUILD_FOR", "").strip().lower()  # a wheel's platform tag
PREBUILD_REQUIRES = ["torch>=2.10", "filelock", "platformdirs", "psutil"]
if OTHER_SYSTEM or sys.platform == "win32":
    PREBUILD_REQUIRES.append("ziglang>=0.17")

prebuild = os.environ.get("OPDECK_BUILD_OPS", "").strip()
if prebuild == "1":
    setup(
        distclass=BinaryDistribution,
        cmdclass={"build_py": BuildWithKernels, "bdist_wheel": PlatformWheel},
        setup_requires=PREBUILD_REQUIRES,  # only here, so that a plain build fetches no torch
    )
elif prebuild in ("", "0"):
    setup()
else:
    sys.exit(f"OPDECK_BUILD_OPS={prebuild!r} is not one of: 0, 1")
