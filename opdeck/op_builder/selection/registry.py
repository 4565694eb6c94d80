"""Looks up the ops' builders by name."""

from typing import cast

from opdeck._utils.text import nearest
from opdeck.op_builder.contract.target import Target

from .builder import OpBuilder
from .discovery import discover


class UnknownOpError(LookupError, ValueError):
    """No op or builder has that name, or the plugin that provides it failed to import."""


def all_ops(target: Target | None = None) -> dict[str, OpBuilder]:
    """A builder for every op, by the op's name: opdeck's own, and those of installed plugins.

    `target` is the device to build for. The default is the current accelerator's.
    """
    return {name: builder(target) for name, builder in _discover()[0].items()}


def get_op_builder(name: str) -> type[OpBuilder]:
    """The builder class for an op's name, such as `"norm"`, or a class name, `"NormBuilder"`.

    Raises:
        UnknownOpError: There is no such op. The message suggests the nearest name.
    """
    builders, broken = _discover()
    known = {**{builder.__name__: builder for builder in builders.values()}, **builders}
    if name in known:
        return known[name]
    if name in broken:
        raise UnknownOpError(f"op {name!r} cannot be loaded: {broken[name]}")
    closest = nearest(name, known, cutoff=0.5)
    hint = f" Did you mean {closest!r}?" if closest else ""
    raise UnknownOpError(f"there is no op builder {name!r}.{hint} The ops: {', '.join(builders)}.")


def create_op_builder(name: str, target: Target | None = None) -> OpBuilder:
    """An instance of `get_op_builder(name)`, for `target` or else the current accelerator."""
    return get_op_builder(name)(target)


def broken_ops() -> dict[str, str]:
    """The reason for each plugin op that could not be loaded, by its entry point's name."""
    return dict(_discover()[1])


def _discover() -> tuple[dict[str, type[OpBuilder]], dict[str, str]]:
    builders, broken = discover()
    return cast(dict[str, type[OpBuilder]], builders), broken
