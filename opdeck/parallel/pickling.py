"""How the objects that opdeck sets on a tensor-parallel model are pickled and copied."""

from collections.abc import Callable
from typing import ClassVar

from opdeck._utils.extensions import ExtensionPoint

Recipe = tuple[Callable[..., object], tuple[object, ...]]

_VERSION = 1
_constructors: dict[str, Callable[..., object]] = {}


class TensorParallelPart:
    """The only class of this package that the pickle of a tensor-parallel model names.

    Programs have no need to use it. Each layer, hook and group is pickled as a version, a kind and
    its constructor's arguments, and is rebuilt from those on loading. A subclass declares its
    `kind`, and both the kind and the arguments are a stored format.

    Each rank saves its own model with `torch.save`, and loads that file again on the same ranks.
    Pickles of earlier releases are converted as they load. Load them on all ranks at the same time,
    because converting the oldest format needs communication. An optimizer in the same file follows
    the converted parameters.
    """

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            cls._kind = kind
            register_kind(kind, cls)

    def _arguments(self) -> tuple[object, ...]:
        """The constructor's arguments. While unpickling, a module among them may still be empty."""
        return ()

    def __reduce_ex__(self, protocol: object) -> Recipe:
        return recipe(self._kind, *self._arguments())

    @classmethod
    def rebuild(cls, version: int, kind: str, *arguments: object) -> object:
        if kind not in _constructors:
            list(ExtensionPoint("tensor_parallel"))  # importing them adds the integrations' kinds
        if version > _VERSION or kind not in _constructors:
            raise ValueError(
                "this tensor-parallel model was pickled by a later release of opdeck: upgrade it"
            )
        return _constructors[kind](*arguments)


def register_kind(kind: str, constructor: Callable[..., object]) -> None:
    _constructors[kind] = constructor


def recipe(kind: str, *arguments: object) -> Recipe:
    return TensorParallelPart.rebuild, (_VERSION, kind, *arguments)
