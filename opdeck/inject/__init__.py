"""Puts opdeck's kernels and tensor parallelism into existing models."""

import importlib
import sys
from typing import Any

from opdeck import parallel
from opdeck._errors import VerificationError
from opdeck.parallel import Policy, register_policy

from ._dequantizing import dequantize_model
from ._dequantizing import dequantize_modules as dequantize_modules
from ._dequantizing import forget_quantizer as forget_quantizer
from ._graphed import execution_path
from ._inject import finish as finish
from ._inject import inject_model
from ._inject import quantize_the_rest as quantize_the_rest
from ._layers import is_transposed as is_transposed
from ._layers import matrices as matrices
from ._layers import matrix_names as matrix_names
from ._planning import MODES as MODES
from ._planning import check_mode as check_mode
from ._planning import left_out as left_out
from ._planning import output_head as output_head
from ._planning import plan_quantization as plan_quantization
from ._planning import warn_of_floats as warn_of_floats
from ._quantizing import Quantizer as Quantizer
from ._quantizing import adopt_weights as adopt_weights
from ._surgery import all_or_nothing as all_or_nothing

__all__ = [
    "Policy",
    "VerificationError",
    "dequantize_model",
    "execution_path",
    "inject_model",
    "load_model",
    "register_policy",
    "save_model",
]


def __getattr__(name: str) -> Any:
    if name in ("load_model", "save_model"):  # public here too, though they stand on this package
        return getattr(importlib.import_module("opdeck"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Their names in the pickles of release bcdf629.
for _name in ("", "._hooks", "._matmul", "._policy", "._shard", "._team"):
    sys.modules[f"{__name__}._parallel{_name}"] = sys.modules[parallel.__name__ + _name]
