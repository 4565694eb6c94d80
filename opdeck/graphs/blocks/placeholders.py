"""Placeholders for the objects that a block's program only passes on, such as its KV cache."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from opdeck.graphs.guards.trace import UnsupportedCode


class Untraceable(UnsupportedCode):
    """The code did something that a program could not repeat for other arguments."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Untraceable("it uses an argument that a program can only pass on")


class Placeholder:
    """Raises `Untraceable` at any use, but for calls of its `methods`.

    `source` is the program's expression for the real object. It passes `isinstance` as a `kind`,
    and without a `kind` that test raises too. `values` is the data that a trial computes with.
    """

    __bool__ = __len__ = __iter__ = __getitem__ = __hash__ = __repr__ = _refuse
    __eq__ = __ne__ = __index__ = _refuse

    def __init__(
        self,
        source: str,
        *,
        kind: type | None = None,
        values: Tensor | None = None,
        **methods: Callable[..., object],
    ) -> None:
        self.source, self.values, self._kind, self._methods = source, values, kind, methods

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind or _refuse()

    def __getattr__(self, name: str) -> Callable[..., object]:
        return self._methods.get(name) or _refuse()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__getattr__("forward")(*args, **kwargs)


class TensorPlaceholder(Tensor):
    """It is a real tensor, since torch's native code trusts `isinstance`."""

    source: str

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        _refuse()

    @classmethod
    def of(cls, source: str) -> "TensorPlaceholder":
        placeholder = torch.empty(0, device="cpu").as_subclass(cls)
        placeholder.source = source
        return placeholder
