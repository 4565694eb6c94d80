"""The system that a library is built for: this one, or another that zig builds for."""

import platform
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    platform: str  # as `sys.platform` spells it
    architecture: str

    @property
    def is_windows(self) -> bool:
        return self.platform == "win32"

    @property
    def library_suffix(self) -> str:
        return ".dll" if self.is_windows else ".so"  # as Python names its modules, on macOS too

    @property
    def library_flags(self) -> tuple[str, ...]:
        position_independent = () if self.is_windows else ("-fPIC",)
        return ("-shared", *position_independent, "-fvisibility=hidden")

    @property
    def zig_target(self) -> str:
        """zig's target triple, with the oldest OS release that torch's own wheels support."""
        releases = {"linux": "linux-gnu.2.28", "darwin": "macos.11.0", "win32": "windows-gnu"}
        return f"{self.architecture}-{releases.get(self.platform, self.platform)}"


def _host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


HOST = System(sys.platform, _host_architecture())

# By the platform tag of a wheel that zig has built.
WHEEL_SYSTEMS = {
    "manylinux_2_28_x86_64": System("linux", "x86_64"),
    "manylinux_2_28_aarch64": System("linux", "aarch64"),
    "macosx_11_0_arm64": System("darwin", "aarch64"),
    "win_amd64": System("win32", "x86_64"),
}
