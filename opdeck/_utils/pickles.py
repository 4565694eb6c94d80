"""Keeps the source's layout and derived state out of pickles, and gives them a version."""

import inspect
import sys
from typing import Any, ClassVar, cast

State = dict[str, Any]  # whatever an object's `__dict__` has


def pin_module(package: str) -> None:
    """Makes pickles name the classes in a package's `__all__` by that package."""
    module = sys.modules[package]
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)):
            value.__module__ = package


_VERSION_KEY = "_pickle_version"


class Versioned:
    """Versions pickles and deep copies. List this mixin before `nn.Module` or `Optimizer`."""

    _PICKLE_VERSION: ClassVar[int] = 1
    _DERIVED: ClassVar[tuple[str, ...]] = ()  # the attributes that `_derive` sets

    def _derive(self) -> None:
        """Rebuilds what a pickle leaves out."""

    def _upgrade(self, state: State) -> None:
        """Changes a state that has no version, if it is an earlier release's.

        It may also come from `Optimizer.load_state_dict`, or a subclass's own `__getstate__`.
        """

    def __getstate__(self) -> State:
        state = cast(State, super().__getstate__())  # type: ignore[misc]
        kept = {name: value for name, value in state.items() if name not in self._DERIVED}
        return {**kept, _VERSION_KEY: self._PICKLE_VERSION}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        if (version := state.pop(_VERSION_KEY, None)) is None:
            self._upgrade(state)
        elif version != self._PICKLE_VERSION:
            raise ValueError(
                f"this pickle of {type(self).__name__} has version {version}, and this opdeck "
                f"reads version {self._PICKLE_VERSION}: upgrade it"
            )
        super().__setstate__(state)  # type: ignore[misc]
        self._derive()
