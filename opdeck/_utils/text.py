"""Text for people: tables, and suggestions for a misspelt name."""

import difflib
from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths[:-1]] + ["-" * len(header[-1])]
    lines = []
    for row in (header, rule, *rows):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def nearest(name: object, known: Iterable[str], cutoff: float = 0.3) -> str | None:
    """The most similar name, if its similarity, from 0 to 1, reaches `cutoff`."""
    matches = difflib.get_close_matches(str(name), list(known), 1, cutoff)
    return matches[0] if matches else None


def unknown(name: object, kind: str, known: Iterable[str]) -> str:
    """Such as "'nrom', which is not a known op. Did you mean 'norm'? The choices: adam, norm"."""
    known = list(known)
    hint = f" Did you mean {closest!r}?" if (closest := nearest(name, known)) else ""
    return f"{name!r}, which is not a known {kind}.{hint} The choices: {', '.join(known)}"
