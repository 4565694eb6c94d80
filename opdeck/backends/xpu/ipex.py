"""intel-extension-for-pytorch, which can be imported only beside the torch it was released for."""

import importlib
import sys
from types import ModuleType

import torch

from opdeck._utils.imports import installed_version, release_of
from opdeck.accelerator.errors import describe

_DISTRIBUTION = "intel-extension-for-pytorch"
_MODULE = "intel_extension_for_pytorch"

_import_failure: str | None = None


def load() -> ModuleType | None:
    """Import it if its release matches torch's. torch.xpu works without it."""
    global _import_failure
    if _import_failure is None and _matches(installed_version(_DISTRIBUTION)):
        try:
            return importlib.import_module(_MODULE)
        except (Exception, SystemExit) as error:
            _import_failure = describe(error)
    return None


def status() -> list[str]:
    """A note for the report, if it is installed."""
    version = installed_version(_DISTRIBUTION)
    if version is None:
        return []
    if not _matches(version):
        needed = ".".join(map(str, release_of(version)))
        state = f"is left unimported: it needs torch {needed}, not {torch.__version__}"
    elif _import_failure:
        state = f"failed to import ({_import_failure})"
    else:
        state = "is in use" if _MODULE in sys.modules else "is imported if xpu is chosen"
    return [f"{_DISTRIBUTION} {version} {state}"]


def _matches(version: str | None) -> bool:
    return version is not None and release_of(version) == release_of(torch.__version__)
