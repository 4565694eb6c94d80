"""Earlier releases pickled each fused block, method and swapped norm by its own class."""

from typing import ClassVar

from torch import nn

from opdeck._migrations.layer_pickles import note_converted
from opdeck.inject import FastPath
from opdeck.inject.norms import SwappedRMSNorm
from opdeck.nn import RMSNorm


class _Replaced:
    """pickle creates an object before it sets its state, so the object is converted in place."""

    def _become(self, role: str, *arguments: object) -> None:
        successor = FastPath.rebuild(1, role, *arguments)
        vars(self).update(vars(successor))
        self.__class__ = type(successor)  # type: ignore[assignment]


class _Method(_Replaced):
    role: ClassVar[str]

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        self._become(self.role, state["module"])
        note_converted(state["module"])


class Forward(_Method):
    role = "forward"


class Generate(_Method):
    role = "generate"


class Apply(_Method):
    role = "_apply"


class AttentionConfig(_Replaced):
    def __setstate__(self, state: dict[str, object]) -> None:
        self._become("config", state["config"], state["replaced"])


class SwappedNorm:
    """Its pickle does not record the class that it replaced, so opdeck's `RMSNorm` is assumed."""

    dump_patches = False  # torch's legacy format reads this of each module's class

    def __new__(cls) -> RMSNorm:  # type: ignore[misc]
        norm = SwappedRMSNorm.__new__(SwappedRMSNorm)
        vars(norm)["stock_class"] = RMSNorm
        return norm
