"""Plain-text tables for the command line."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths[:-1]] + ["-" * len(header[-1])]
    lines = (zip(line, widths, strict=True) for line in (header, rule, *rows))
    return "\n".join("  ".join(cell.ljust(w) for cell, w in line).rstrip() for line in lines)
