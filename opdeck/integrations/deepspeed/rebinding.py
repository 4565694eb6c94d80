"""Points DeepSpeed's modules at our builders, since they keep the ones that they imported."""

import importlib
import sys
from types import ModuleType

from opdeck.accelerator import Accelerator, get_accelerator

from .accelerator import ADAPTER
from .builders import SERVED, ServedBuilder, ServedOp
from .unserved import UNSERVED, Incompatible

_BUILDERS = "deepspeed.ops.op_builder"
# Where some release keeps an op once it has loaded it: module, class (or none) and attribute.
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

_bound_for: Accelerator | None = None


def patch_builders(all_ops: ModuleType, table: str) -> None:
    follow_accelerator()


def follow_accelerator() -> None:
    """Rebinds after a change of accelerator, since DeepSpeed's own builders depend on it."""
    global _bound_for
    if _bound_for is not get_accelerator():
        _rebind_builders()
        _forget_loaded_ops()
        _list_served_ops()
        _bound_for = get_accelerator()


def _rebind_builders() -> None:
    package = importlib.import_module(_BUILDERS)
    names = {name for name in dir(package) if name.endswith("Builder")}
    bound = {name: getattr(package, name) for name in names - {"OpBuilder", "CUDAOpBuilder"}}
    for path, module in list(sys.modules.items()):
        # The modules under op_builder define DeepSpeed's own builders, and keep them.
        if module and path.startswith("deepspeed.") and not path.startswith(f"{_BUILDERS}."):
            namespace = vars(module)
            for name in bound.keys() & namespace.keys():
                if namespace[name] is bound[name]:
                    namespace[name] = ADAPTER.get_op_builder(name)


def _forget_loaded_ops() -> None:
    for path, owner, attribute in _LOADED_OPS:
        module = sys.modules.get(f"deepspeed.{path}")
        holder = getattr(module, owner, None) if owner else module
        if not isinstance(getattr(holder, attribute, None), ServedOp | None):
            setattr(holder, attribute, None)


def _list_served_ops() -> None:
    """Enters our builders in the tables behind `__compatible_ops__` and DeepSpeed's op report."""
    known = importlib.import_module(f"{_BUILDERS}.all_ops").ALL_OPS
    # Asking for the attribute would make DeepSpeed run a compiler for each op.
    probed = vars(sys.modules["deepspeed.ops"]).get("__compatible_ops__")
    unserved = map(ADAPTER.get_op_builder, UNSERVED)
    refused = [builder for builder in unserved if builder and issubclass(builder, Incompatible)]
    kinds: list[type[ServedBuilder] | type[Incompatible]] = [*SERVED.values(), *refused]
    for kind in kinds:
        builder = known[kind.NAME] = kind()
        if probed is not None:
            probed[kind.NAME] = builder.is_compatible()
