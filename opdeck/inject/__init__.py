"""Puts opdeck's kernels and tensor parallelism into existing models."""

import sys

from opdeck import parallel
from opdeck.formats import save_model
from opdeck.parallel import Policy, register_policy

from ._graphed import execution_path
from ._inject import inject_model
from ._loading import load_model
from ._quantizing import MODES as MODES
from ._verification import VerificationError

__all__ = [
    "Policy",
    "VerificationError",
    "execution_path",
    "inject_model",
    "load_model",
    "register_policy",
    "save_model",
]

# Their names in the pickles of release bcdf629.
for _name in ("", "._hooks", "._matmul", "._policy", "._shard", "._team"):
    sys.modules[f"{__name__}._parallel{_name}"] = sys.modules[parallel.__name__ + _name]
