"""Late imports of packages that only an extra installs, and their versions."""

import importlib
import importlib.metadata
import re
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"this needs {package}, which is not installed: install opdeck with its '{extra}' "
            f'extra (pip install ".[{extra}]" in a checkout)',
            name=package,
        ) from error


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor number."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])
