"""Gives a module a subclass of its own class, whose methods run on opdeck's kernels where they can.

Unlike a method that is set on the instance, a class survives every kind of copy, such as a
`DataParallel` replica or a trial's probe.
"""

import copyreg
from collections.abc import Callable, Mapping
from typing import ClassVar, cast

from torch import nn

from opdeck._utils.objects.methods import has_own_forward
from opdeck.nn.libraries import set_class

from .libraries import LIBRARIES
from .norm_trials import is_norm, norm_forward

_PICKLE_VERSION = 1


class OnKernels:
    """Marks a module that `inject_model` gave a subclass which uses opdeck's kernels.

    Unusual norms and the mixers of hybrid models get such a subclass. It has the name of the
    original class, which is its first base. `OnKernels` is the second, and is public because
    pickles name it.
    """

    stock_class: ClassVar[type[nn.Module]]

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names only the stock class, and loading builds what this release would."""
        state = cast(nn.Module, self).__getstate__()
        if "stock_class" not in vars(type(self)):  # somebody has made a subclass of ours
            return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]
        return OnKernels.rebuild, (_PICKLE_VERSION, self.stock_class), state

    @classmethod
    def rebuild(cls, version: int, stock_class: type[nn.Module]) -> nn.Module:
        """For pickles only."""
        if version > _PICKLE_VERSION:
            raise ValueError("this model was pickled by a later release of opdeck: upgrade it")
        kind = _with_kernels(stock_class) or _as_norm(stock_class)
        return kind.__new__(kind)


_with_library_kernels: dict[type[nn.Module], type[nn.Module]] = {}
_as_norms: dict[type[nn.Module], type[nn.Module]] = {}


def put_on_kernels(model: nn.Module) -> None:
    """Subclass each norm, and each module for whose class an integration has faster methods."""
    modules = [module for module in model.modules() if _may_change_class(module)]
    subclasses = {kind: _with_kernels(kind) for kind in set(map(type, modules))}
    for module in modules:
        if subclass := subclasses[type(module)]:
            set_class(module, subclass)
        elif is_norm(module):
            set_class(module, _as_norm(type(module)))


def _may_change_class(module: nn.Module) -> bool:
    return not (isinstance(module, OnKernels) or has_own_forward(module))


def _with_kernels(kind: type[nn.Module]) -> type[nn.Module] | None:
    """The subclass, or None. None is not cached, since a patch to the class may be undone."""
    if kind not in _with_library_kernels:
        methods: dict[str, Callable[..., object]] = {}
        for library in LIBRARIES:
            methods.update(library.methods_on_kernels(kind))
        if not methods:
            return None
        _with_library_kernels[kind] = _subclass(kind, methods)
    return _with_library_kernels[kind]


def _as_norm(kind: type[nn.Module]) -> type[nn.Module]:
    if kind not in _as_norms:
        _as_norms[kind] = _subclass(kind, {"forward": norm_forward(kind)})
    return _as_norms[kind]


def _subclass(
    kind: type[nn.Module], methods: Mapping[str, Callable[..., object]]
) -> type[nn.Module]:
    for name, method in methods.items():
        method.__name__ = name  # a bound method is pickled by it
    # Libraries find a class's file, and choose what to wrap or initialize, by these names.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind, OnKernels), {**methods, **names, "stock_class": kind})
