"""All that opdeck knows of other libraries, one package for each.

`import opdeck` imports and patches none of them. It registers a quantizer with transformers, and an
accelerator with DeepSpeed, once the program imports those. Integrations connect in four ways:

- An `ExtensionPoint` lets a core package ask about a library's classes. The integration answers in
  a module of that name, which is loaded only if the library is in use.
- A `Slot` is the one typed attribute that a package keeps on a library's object.
- The library's own hooks are used wherever it has some.
- A `Patch` replaces an attribute where there is no hook. `patches` lists them all.
"""

import importlib
import pkgutil
from types import ModuleType

from opdeck._utils import extensions, patching
from opdeck._utils.imports import when_imported

from .patches import PATCHES

_LIBRARIES = [folder.name for folder in pkgutil.iter_modules(__path__) if folder.ispkg]


def register() -> None:
    """All that `import opdeck` does about other libraries. It imports and patches none."""
    extensions.register({library: f"{__name__}.{library}" for library in _LIBRARIES})
    patching.register(PATCHES)
    when_imported("transformers.quantizers.auto", _register_quantizer)
    when_imported("deepspeed.accelerator", _register_accelerator)


def _register_quantizer() -> None:
    from .transformers import register

    register()


def _register_accelerator() -> None:
    from .deepspeed.installation import serve_unknown_backend

    serve_unknown_backend()


def __getattr__(name: str) -> ModuleType:
    if name not in _LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
