"""A pytest plugin that ends the suite with a table of the operators, and can save it as JSON.

The file of `--conformance-json` has these keys:

- `version`: 1. It changes when a key is removed or changes its meaning.
- `opdeck`, `torch`, `accelerator` and `device`: what was tested.
- `workers`: how many processes ran tests.
- `passed`: whether all the selected tests passed.
- `operators`: one object for each row, with the fields of `assessment.Assessment`.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest
import torch

from opdeck._utils.files import atomic_write
from opdeck._utils.text import format_table
from opdeck._version import __version__
from opdeck.accelerator import Accelerator

from .assessment import Assessment

_FORMAT_VERSION = 1
_PROPERTY = "opdeck_conformance"

Json = dict[str, Any]


def record(test: pytest.Item, accelerator: Accelerator, rows: Iterable[Assessment]) -> None:
    """The rows travel in the test's report, which xdist sends from a worker to its controller."""
    where = {"accelerator": accelerator.name, "device": accelerator.device_model()}
    test.user_properties.append((_PROPERTY, json.dumps([where, [*map(asdict, rows)]])))


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        return
    path = None
    if name := config.getoption("conformance_json", None):
        path = config.invocation_params.dir / Path(name).expanduser()
        if path.is_dir() or not path.parent.is_dir():
            raise pytest.UsageError(
                f"--conformance-json: {path} is not a file in an existing folder"
            )
    config.pluginmanager.register(_Summary(path))


class _Summary:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._where: Json = {"accelerator": None, "device": None}
        self._rows: list[Json] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        recorded = dict(report.user_properties).get(_PROPERTY)
        if recorded and report.when == "call":
            self._where, rows = json.loads(str(recorded))
            self._rows += rows

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._rows.sort(key=lambda row: row["op"])
        if not self._path:
            return
        document = {
            "version": _FORMAT_VERSION,
            "opdeck": __version__,
            "torch": torch.__version__,
            **self._where,
            "workers": _workers(session.config),
            "passed": exitstatus == pytest.ExitCode.OK,
            "operators": self._rows,
        }
        with atomic_write(self._path) as draft:
            draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    def pytest_terminal_summary(
        self, terminalreporter: "pytest.TerminalReporter", config: pytest.Config
    ) -> None:
        if not self._rows:
            return
        terminalreporter.section("operators on {accelerator} ({device})".format(**self._where))
        terminalreporter.line("\n".join([_table(self._rows), *_reasons(self._rows)]))
        if _workers(config) > 1:
            terminalreporter.line("Other tests ran meanwhile. For true times, run without xdist.")


def _workers(config: pytest.Config) -> int:
    return len(config.getoption("tx", None) or ()) or 1


def _table(rows: list[Json]) -> str:
    def cells(row: Json) -> list[str]:
        times = [_duration(row["seconds"]), _duration(row["reference_seconds"])]
        speedup = f"{row['speedup']:.2f}x" if row["speedup"] else "-"
        names = [row[key] for key in ("op", "operator", "kernel", "verdict")]
        return [*names, *times, speedup, row["workload"] or "-"]

    header = ["op", "operator", "kernel", "verdict", "time", "reference", "speedup", "workload"]
    return format_table(header, [*map(cells, rows)])


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.3f} ms"


def _reasons(rows: list[Json]) -> list[str]:
    """Each cause once, since a missing compiler hits every operator."""
    operators: dict[str, list[str]] = {}
    for row in rows:
        causes = [f"{k['kernel']} was rejected: {k['reason']}" for k in row["set_aside"]]
        if row["error"]:
            causes.append(f"{row['kernel']} failed: {row['error']}")
        for cause in dict.fromkeys(causes):
            operators.setdefault(cause.splitlines()[0], []).append(row["operator"])
    return [f"{', '.join(names)}: {cause}" for cause, names in operators.items()]
