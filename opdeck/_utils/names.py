"""Words for a name that is none of the known ones."""

import difflib
from collections.abc import Iterable


def nearest(name: object, known: Iterable[str], cutoff: float = 0.3) -> str | None:
    """The most similar name, if its similarity, from 0 to 1, reaches `cutoff`."""
    return next(iter(difflib.get_close_matches(str(name), list(known), 1, cutoff)), None)


def unknown(name: object, kind: str, known: Iterable[str]) -> str:
    """Such as "'nrom', which is no op. Did you mean 'norm'? The choices: adam, norm"."""
    known = list(known)
    hint = f" Did you mean {closest!r}?" if (closest := nearest(name, known)) else ""
    return f"{name!r}, which is no {kind}.{hint} The choices: {', '.join(known)}"
