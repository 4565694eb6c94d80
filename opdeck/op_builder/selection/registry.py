"""Gives the ops' builders by name."""

from typing import cast

from opdeck.op_builder.contract.target import Target

from .builder import OpBuilder
from .discovery import discover


class UnknownOpError(LookupError, ValueError):
    """No builder has that name."""


def all_ops(target: Target | None = None) -> dict[str, OpBuilder]:
    """Every op's builder, by the op's name."""
    return {name: builder(target) for name, builder in _discover()[0].items()}


def get_op_builder(name: str) -> type[OpBuilder]:
    """The builder class for an op's name ("norm") or a builder's ("NormBuilder")."""
    builders, broken = _discover()
    known = {**{builder.__name__: builder for builder in builders.values()}, **builders}
    if name in known:
        return known[name]
    if name in broken:
        raise UnknownOpError(f"op {name!r} cannot be loaded: {broken[name]}")
    import difflib

    nearest = difflib.get_close_matches(str(name), known, n=3, cutoff=0.5)
    hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
    raise UnknownOpError(f"there is no op builder {name!r}.{hint} The ops: {', '.join(builders)}.")


def create_op_builder(name: str, target: Target | None = None) -> OpBuilder:
    return get_op_builder(name)(target)


def broken_ops() -> dict[str, str]:
    """Why each outside op that could not be loaded was left out."""
    return dict(_discover()[1])


def _discover() -> tuple[dict[str, type[OpBuilder]], dict[str, str]]:
    builders, broken = discover()
    return cast(dict[str, type[OpBuilder]], builders), broken
