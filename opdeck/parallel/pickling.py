"""How the objects that opdeck sets on a tensor-parallel model are pickled and copied."""

from typing import ClassVar

from opdeck._utils.extensions import ExtensionPoint

_VERSION = 1

_kinds: dict[str, type["TensorParallelPart"]] = {}


class TensorParallelPart:
    """The one class by which a pickle names a model's layers, hooks, scopes and group.

    Each is stored as a version, a kind and its constructor's arguments, and is built anew from
    those. A subclass states its `kind`. That and the arguments are a stored format.
    """

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            cls._kind, _kinds[kind] = kind, cls

    def _arguments(self) -> tuple[object, ...]:
        """A module among them may still be empty when the constructor gets it."""
        return ()

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return TensorParallelPart.rebuild, (_VERSION, self._kind, *self._arguments())

    @classmethod
    def rebuild(cls, version: int, kind: str, *arguments: object) -> "TensorParallelPart":
        if kind not in _kinds:
            list(ExtensionPoint("tensor_parallel"))  # importing them adds the integrations' kinds
        if version > _VERSION or kind not in _kinds:
            raise ValueError(
                "this tensor-parallel model was pickled by a later release of opdeck: upgrade it"
            )
        return _kinds[kind](*arguments)
