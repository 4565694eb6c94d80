"""The public functions and builders of opdeck's own ops.

Each folder of this package is one op, and its `__all__` is exported here. They all have these
files:

- `operators.py`: the operators and the builder.
- `functions.py`: the public functions, if there are any.
- `reference.py`, `samples.py`, `workload.py`: the references in plain torch, the calls on which
  kernels are checked, and the calls that the conformance suite times.
- `cpu/`: `kernel.cpp` and its headers.
- `triton/`: the launch code in `__init__.py`, and the kernels in `programs.py`. An op that only the
  CPU calls has none.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

__all__: list[str] = []

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def _export_every_op() -> None:
    for folder in pkgutil.iter_modules(__path__):
        if folder.ispkg and not folder.name.startswith("_"):
            op = importlib.import_module(f"{__name__}.{folder.name}")
            for name in getattr(op, "__all__", ()):
                globals()[name] = exported = getattr(op, name)
                exported.__module__ = __name__  # so that pickles do not depend on the op's files
                __all__.append(name)


_export_every_op()
