"""Keeps the source's layout and derived state out of pickles, and gives them a version."""

import inspect
import sys
from typing import ClassVar, cast


def pin_module(package: str) -> None:
    """Makes pickles name the classes in a package's `__all__` by that package."""
    module = sys.modules[package]
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)):
            value.__module__ = package


_VERSION_KEY = "_pickle_version"


class Versioned:
    """A mixin, ahead of `nn.Module` or `Optimizer`. Copies go the same way as pickles."""

    _PICKLE_VERSION: ClassVar[int] = 1
    _DERIVED: ClassVar[tuple[str, ...]] = ()  # the attributes that `_derive` sets

    def _derive(self) -> None:
        """Rebuilds what a pickle leaves out."""

    def __getstate__(self) -> dict[str, object]:
        state = cast(dict[str, object], super().__getstate__())
        kept = {name: value for name, value in state.items() if name not in self._DERIVED}
        return with_version(kept, self._PICKLE_VERSION)

    def __setstate__(self, state: dict[str, object]) -> None:
        state = dict(state)
        # `Optimizer.load_state_dict` calls this too, with no version.
        if (version := state.pop(_VERSION_KEY, 1)) != self._PICKLE_VERSION:
            raise ValueError(
                f"this pickle of {type(self).__name__} has version {version}, and this opdeck "
                f"reads version {self._PICKLE_VERSION}: save its state dict with the release "
                "that wrote it, and load that"
            )
        super().__setstate__(state)  # type: ignore[misc]
        self._derive()


def with_version(state: dict[str, object], version: int) -> dict[str, object]:
    return {**state, _VERSION_KEY: version}
