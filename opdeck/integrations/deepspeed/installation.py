"""`install`, which gives DeepSpeed opdeck's accelerator and applies the patches that it needs."""

import importlib
import os
import sys

from opdeck._utils.errors import tolerating
from opdeck._utils.imports import installed_version, release_of, require, when_imported
from opdeck._utils.patching import Feature, Need, install_patches, require_feature
from opdeck.accelerator import get_accelerator

_OLDEST, _NEWEST = (0, 18), (0, 20)


class UnsupportedVersionError(RuntimeError):
    """The installed DeepSpeed is older or newer than the versions that opdeck supports."""


def install(*, codes: str | None = None) -> None:
    """Make DeepSpeed use opdeck's accelerator and kernels, for the rest of this process.

    Call it before or after `import deepspeed`, but before creating an engine or an optimizer. It
    may be called again, and cannot be undone. `deepspeed.get_accelerator()` then forwards to
    `opdeck.get_accelerator()`, also after a later `opdeck.set_accelerator()`.

    It also patches DeepSpeed where an accelerator has no say. If a release has moved a patch's
    target, only that feature raises an error, when it is used.

    - ZeRO accepts opdeck's optimizers, except `FusedLamb`, without `zero_allow_untested_optimizer`.
    - ZeRO++ flattens its scales before it gathers them, as gloo requires.
    - `inference_all_reduce` sums CPU tensors in shared memory, within any process group.
    - Injected layers, the hybrid engine's too, follow the model's activation, MLP width,
      `use_parallel_residual`, `rotary_emb_base` and attention scaling. A setting or an argument
      that they would ignore, such as `rope_scaling` or `head_mask`, raises `ValueError`.
    - Each injected layer continues from the `past_key_values` that it is given, so models and
      conversations can alternate. A model that passes none, as Meta's Llama 2 code does, holds one
      conversation at a time, until `generate` or `reset_cache()` starts another.

    Args:
        codes: What ZeRO++ sends: `"integer"` for int8 weights and int4 gradients, or `"float"` for
            fp8 and fp4. None keeps the current choice, which is `"integer"` at first.

    Raises:
        UnsupportedVersionError: If DeepSpeed is not of a version from 0.18 to 0.20.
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
    """Registers the adapter if DS_ACCELERATOR names a backend that DeepSpeed would reject.

    Accelerate imports DeepSpeed wherever it is installed, so this also matters to programs that do
    not use it. If DeepSpeed's registry has changed, nothing is registered, and DeepSpeed raises.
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
