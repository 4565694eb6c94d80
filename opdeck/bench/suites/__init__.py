"""One module a suite, found by name.

A suite's docstring is its help. `run(options)` yields a `Case` for each measurement and a `Goal`
for each target; `add_arguments(parser)` is optional. Peers are imported inside `run`. A suite that
sets `ONLY_BY_NAME` is no part of a plain `opdeck bench`.
"""

import importlib
import pkgutil
from types import ModuleType


def all_suites() -> dict[str, ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {n: importlib.import_module(f"{__name__}.{n}") for n in names if not n.startswith("_")}
