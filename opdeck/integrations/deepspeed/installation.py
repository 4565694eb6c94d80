"""Hands DeepSpeed opdeck's accelerator. `install()` also asks for the bridge's patches."""

import importlib
import os
import sys

from opdeck._utils.errors import tolerating
from opdeck._utils.imports import installed_version, release_of, require, when_imported
from opdeck._utils.patching import Feature, Need, install_patches, require_feature
from opdeck.accelerator import get_accelerator

_OLDEST, _NEWEST = (0, 18), (0, 20)


class UnsupportedVersionError(RuntimeError):
    """The installed DeepSpeed is outside the range of versions that the adapter was written for."""


def install(*, codes: str | None = None) -> None:
    """Make DeepSpeed use opdeck's accelerator and kernels, for the rest of this process.

    Call it before or after `import deepspeed`, and before making an engine or an optimizer.
    Calling it again does no harm. `codes` is what ZeRO++ sends from now on: "integer", as at
    first, or "float" for fp8 weights and fp4 gradients.
    """
    if codes not in (None, "integer", "float"):
        raise ValueError(f'codes must be "integer" or "float", not {codes!r}')
    get_accelerator()  # a bad choice of backend fails here, and not halfway through an import
    if "deepspeed" not in sys.modules and (version := installed_version("deepspeed")):
        _check_version(version)
        # DeepSpeed chooses an accelerator as it is imported, and refuses a plugin's name.
        when_imported("deepspeed.accelerator", _set_accelerator)
    _check_version(getattr(require("deepspeed", "deepspeed"), "__version__", "unknown"))
    _set_accelerator()
    from . import rebinding
    from .extensions import quantizer

    if codes:
        quantizer.uses_floats = codes == "float"
    install_patches(Need.DEEPSPEED_BRIDGE)
    require_feature(Feature.DEEPSPEED_BUILDERS)
    rebinding.follow_accelerator()


def serve_unknown_backend() -> None:
    """Registers the adapter if DS_ACCELERATOR has a name that DeepSpeed's import would refuse.

    Accelerate imports DeepSpeed wherever it is installed. If its registry has changed, nothing is
    registered, and DeepSpeed refuses the name in its own words.
    """
    name = os.environ.get("DS_ACCELERATOR")
    if name is None or not _is_supported(installed_version("deepspeed") or ""):
        return
    with tolerating(ImportError, AttributeError, TypeError, AssertionError):
        registry = importlib.import_module("deepspeed.accelerator.real_accelerator")
        if name not in registry.SUPPORTED_ACCELERATOR_LIST and registry.ds_accelerator is None:
            _set_accelerator()


def _is_supported(version: str) -> bool:
    return _OLDEST <= release_of(version) <= _NEWEST


def _check_version(version: str) -> None:
    if not _is_supported(version):
        oldest, newest = (".".join(map(str, bound)) for bound in (_OLDEST, _NEWEST))
        raise UnsupportedVersionError(
            f"opdeck supports DeepSpeed {oldest} to {newest}, and version {version} is installed: "
            f'pip install "deepspeed>={oldest},<={newest}.99"'
        )


def _set_accelerator() -> None:
    from .accelerator import ADAPTER

    importlib.import_module("deepspeed.accelerator").set_accelerator(ADAPTER)
