"""The batch-invariant mode that goes around a float model's passes, in a batch and in `generate`.

A quantized model's modules bring their own. A float model's are left as they are, since it may
also be trained, exported or replicated.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from opdeck._utils.torch_internals import is_compiled
from opdeck.op_builder.build.isa import matrix_unit_dtypes
from opdeck.quantization.weight import QuantizedWeight

from .products import batch_invariant_mode

ModeFactory = Callable[[], AbstractContextManager[object]]


def invariant_mode_in_batch(model: nn.Module) -> ModeFactory:
    """The mode for the model's passes in a continuous batch, if it is a float model on the CPU."""
    is_float = all(p.is_cpu and not isinstance(p, QuantizedWeight) for p in model.parameters())
    if is_float and not any(map(_is_compiled, model.modules())):
        return batch_invariant_mode
    return nullcontext


def invariant_mode_in_generate(model: nn.Module) -> ModeFactory:
    """The same for `generate`, unless torch's products use matrix units.

    opdeck's kernel does not use those, and would make a prefill much slower.
    """
    dtypes = matrix_unit_dtypes()
    if sys.platform == "darwin" or (dtypes and any(p.dtype in dtypes for p in model.parameters())):
        return nullcontext
    return invariant_mode_in_batch(model)


def _is_compiled(module: nn.Module) -> bool:
    """The compiler would trace the mode, and compile again for it."""
    return bool(module._compiled_call_impl) or is_compiled(vars(module).get("forward"))
