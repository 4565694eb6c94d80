"""Puts the adapter in place, and mends what DeepSpeed bound to its own accelerator on import."""

import importlib
import os
import sys
from typing import Any

from opdeck._utils.import_hook import when_imported
from opdeck._utils.optional import installed_version, release_of, require
from opdeck.accelerator import get_accelerator

_OLDEST, _NEWEST = (0, 18), (0, 20)
_BUILDERS = "deepspeed.ops.op_builder"
# Where DeepSpeed keeps an op once it has loaded it: module, class (or none) and attribute.
_LOADED_OPS = (
    ("runtime.comm.coalesced_collectives", "", "quantizer_module"),
    ("inference.quantization.utils", "", "quantizer_module"),
    ("ops.fp_quantizer.quantize", "", "fp_quant_module"),
    ("ops.random_ltd.dropping_utils", "", "random_ltd_module"),
    ("ops.transformer.inference.bias_add", "", "spatial_cuda_module"),
    ("ops.quantizer.quantizer", "", "quantizer_cuda_module"),
    ("ops.transformer.inference.op_binding.base", "BaseOp", "inference_module"),
    ("runtime.zero.weight_quantizer", "", "_weight_quantizer"),
    ("runtime.zero.weight_quantizer", "ZeROWeightQuantizer", "backend_module"),
    ("runtime.zero.partition_parameters", "CUDAQuantizer", "quantizer_cuda_module"),
)

_adapter: Any = None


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
    from . import runtime
    from .extensions import quantizer
    from .inference import injection

    if codes:
        quantizer.uses_floats = codes == "float"
    _rebind_builders()
    _forget_loaded_ops()
    _list_served_ops()
    runtime.mend(_adapter)
    injection.mend()


def serve_unknown_backend() -> None:
    """DeepSpeed's import fails on a name in DS_ACCELERATOR that only opdeck knows, and accelerate
    imports it wherever it is installed."""
    known = importlib.import_module("deepspeed.accelerator.real_accelerator")
    is_unknown = os.environ.get("DS_ACCELERATOR", "cpu") not in known.SUPPORTED_ACCELERATOR_LIST
    is_supported = _OLDEST <= release_of(installed_version("deepspeed") or "") <= _NEWEST
    if is_unknown and is_supported and known.ds_accelerator is None:
        _set_accelerator()


def _check_version(version: str) -> None:
    if not _OLDEST <= release_of(version) <= _NEWEST:
        oldest, newest = (".".join(map(str, bound)) for bound in (_OLDEST, _NEWEST))
        raise UnsupportedVersionError(
            f"opdeck supports DeepSpeed {oldest} to {newest}, and version {version} is installed: "
            f'pip install "deepspeed>={oldest},<={newest}.99"'
        )


def _set_accelerator() -> None:
    global _adapter
    from .accelerator import OpdeckAccelerator

    _adapter = _adapter or OpdeckAccelerator()
    importlib.import_module("deepspeed.accelerator").set_accelerator(_adapter)


def _rebind_builders() -> None:
    """DeepSpeed's modules hold the builder classes that were current when they were imported."""
    package = importlib.import_module(_BUILDERS)
    names = {name for name in vars(package) if name.endswith("Builder")}
    bound = {name: getattr(package, name) for name in names - {"OpBuilder", "CUDAOpBuilder"}}
    for path, module in list(sys.modules.items()):
        # The modules under op_builder define DeepSpeed's own builders, and keep them.
        if module and path.startswith("deepspeed.") and not path.startswith(f"{_BUILDERS}."):
            for name in bound.keys() & vars(module).keys():
                if vars(module)[name] is bound[name]:
                    setattr(module, name, _adapter.get_op_builder(name))


def _forget_loaded_ops() -> None:
    for path, owner, attribute in _LOADED_OPS:
        module = sys.modules.get(f"deepspeed.{path}")
        holder = getattr(module, owner, None) if owner else module
        loaded = getattr(holder, attribute, None)
        if loaded is not None and not type(loaded).__module__.startswith(__package__):
            setattr(holder, attribute, None)


def _list_served_ops() -> None:
    """Enter our builders in the tables behind `__compatible_ops__` and DeepSpeed's op report."""
    from .builders import SERVED
    from .unserved import UNSERVED, Incompatible

    known = importlib.import_module(f"{_BUILDERS}.all_ops").ALL_OPS
    probed = vars(sys.modules["deepspeed.ops"]).get("__compatible_ops__")
    refused = (
        b for name in UNSERVED if issubclass(b := _adapter.get_op_builder(name), Incompatible)
    )
    for builder in (*SERVED.values(), *refused):
        known[builder.NAME] = builder()
        if probed is not None:
            probed[builder.NAME] = builder().is_compatible()
