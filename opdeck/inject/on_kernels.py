"""Gives a module a subclass of its own class, whose methods run on our kernels where they can.

Unlike a method that is set on the module, a class goes with every kind of copy, such as a replica
or a twin for an experiment.
"""

from typing import ClassVar

from torch import nn

from opdeck._utils.methods import has_own_forward
from opdeck.nn.libraries import set_class

from .libraries import LIBRARIES

_PICKLE_VERSION = 1


class OnKernels:
    """The second base of such a subclass. The first is `stock_class`, whose name it keeps."""

    stock_class: ClassVar[type[nn.Module]]

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names only the stock class, and loading builds what this release would."""
        return OnKernels.rebuild, (_PICKLE_VERSION, self.stock_class), self.__getstate__()

    @classmethod
    def rebuild(cls, version: int, stock_class: type[nn.Module]) -> nn.Module:
        """For pickles only."""
        if version > _PICKLE_VERSION:
            raise ValueError("this model was pickled by a later release of opdeck: upgrade it")
        kind = _subclass_of(stock_class) or stock_class
        return kind.__new__(kind)


_subclasses: dict[type[nn.Module], type[nn.Module]] = {}


def put_on_kernels(model: nn.Module) -> None:
    modules = [module for module in model.modules() if _may_change_class(module)]
    subclasses = {kind: _subclass_of(kind) for kind in set(map(type, modules))}
    for module in modules:
        if subclass := subclasses[type(module)]:
            set_class(module, subclass)


def _may_change_class(module: nn.Module) -> bool:
    return not (isinstance(module, OnKernels) or has_own_forward(module))


def _subclass_of(kind: type[nn.Module]) -> type[nn.Module] | None:
    if kind not in _subclasses:
        methods = {}
        for library in LIBRARIES:
            methods.update(library.methods_on_kernels(kind))
        if not methods:
            return None
        # Libraries find a class's file, and choose what to wrap or initialize, by these names.
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        members = {**methods, **names, "stock_class": kind}
        _subclasses[kind] = type(kind.__name__, (kind, OnKernels), members)
    return _subclasses[kind]
