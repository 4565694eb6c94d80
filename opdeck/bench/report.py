"""Shows a benchmark run: as text, as JSON and as a chart."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from opdeck._utils.imports import require
from opdeck._utils.text import format_table
from opdeck._version import __version__
from opdeck.accelerator import get_accelerator

from .results import OURS, Case, Goal

Results = Mapping[str, Sequence[Case | Goal]]


def environment() -> dict[str, Any]:
    accelerator = get_accelerator()
    return {
        "opdeck": __version__,
        "torch": torch.__version__,
        "accelerator": accelerator.name,
        "processor": accelerator.device_model(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }


def duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def as_text(results: Sequence[Case | Goal]) -> str:
    # Cases with the same columns share a table.
    tables: dict[tuple[str, ...], list[list[str]]] = {}
    for case in _cases(results):
        cells = {_label(case, name): duration(time) for name, time in case.seconds.items()}
        if case.speedup:
            cells["speed-up"] = f"{case.speedup:.2f}×"
        cells |= {name: _figure(value) for name, value in case.figures.items()}
        tables.setdefault(("case", *cells), []).append([case.name, *cells.values()])
    for goal in _goals(results):
        bound = f"{'at most' if goal.at_most else 'at least'} {goal.bound:g}"
        row = [goal.name, _figure(goal.measured), bound, "met" if goal.met else "MISSED"]
        tables.setdefault(("target", "measured", "bound", "result"), []).append(row)
    return "\n\n".join(format_table(header, rows) for header, rows in tables.items())


def as_json(results: Results) -> dict[str, Any]:
    suites = {
        suite: {
            "cases": [{**asdict(case), "speedup": case.speedup} for case in _cases(found)],
            "targets": [{**asdict(goal), "met": goal.met} for goal in _goals(found)],
        }
        for suite, found in results.items()
    }
    return {"version": 1, "environment": environment(), "suites": suites}


def draw_chart(suite: str, results: Sequence[Case | Goal], path: Path) -> None:
    """One group of bars a case: each contender's speed as a multiple of the slowest one's."""
    cases = [case for case in _cases(results) if case.seconds]
    bars = sum(len(case.seconds) + 1 for case in cases)
    figure = require("matplotlib.figure", "bench").Figure((9, 1.2 + 0.19 * bars), layout="tight")
    axes = figure.subplots()
    row, ticks = 0, []
    for case in cases:
        ticks.append(row + (len(case.seconds) - 1) / 2)
        for name, time in case.seconds.items():
            colour = "#0b6bcb" if name.startswith(OURS) else "#9aa4af"
            style = {"fill": False, "hatch": "//"} if name == case.limit else {}
            bar = axes.barh(row, max(case.seconds.values()) / time, color=colour, **style)
            axes.bar_label(bar, [f"{_label(case, name)}: {duration(time)}"], padding=3, fontsize=7)
            row += 1
        row += 1
    axes.set_yticks(ticks, [case.name for case in cases], fontsize=8, parse_math=False)
    axes.margins(x=0.45, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("speed, as a multiple of the case's slowest contender")
    axes.set_title("{0}: {processor}, {threads} threads".format(suite, **environment()))
    figure.savefig(path, dpi=110)


def _cases(results: Sequence[Case | Goal]) -> list[Case]:
    return [result for result in results if isinstance(result, Case)]


def _goals(results: Sequence[Case | Goal]) -> list[Goal]:
    return [result for result in results if isinstance(result, Goal)]


def _label(case: Case, name: str) -> str:
    return f"{name} (limit)" if name == case.limit else name


def _figure(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
