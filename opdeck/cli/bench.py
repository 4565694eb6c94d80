"""Measure the ops and models beside other libraries."""

import argparse
import copy
import importlib.util
import json
import sys
from pathlib import Path

import torch

from opdeck._utils.argument_types import positive_float
from opdeck.bench import report
from opdeck.bench.results import Case, Goal
from opdeck.bench.suites import all_suites


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared_arguments(parser)
    parser.set_defaults(seconds=1.0, out=Path("bench-results"), quick=False, json=False)
    parser.set_defaults(strict=False)
    suites = parser.add_subparsers(dest="suite", title="suites (default: all but serve)")
    for name, suite in all_suites().items():
        summary = (suite.__doc__ or "").partition("\n")[0]
        child = suites.add_parser(name, help=summary, description=suite.__doc__)
        _add_shared_arguments(child)
        if hasattr(suite, "add_arguments"):
            suite.add_arguments(child)


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    # Without defaults of their own, these may stand before or after the suite's name.
    group = parser.add_argument_group("measuring", argument_default=argparse.SUPPRESS)
    group.add_argument("--seconds", type=positive_float, help="time for each case (default: 1)")
    group.add_argument("--quick", action="store_true", help="only the smallest cases, no targets")
    group.add_argument(
        "--out", type=Path, help="folder for JSON and charts (default: bench-results)"
    )
    group.add_argument("--json", action="store_true", help="print JSON instead of tables")
    group.add_argument("--strict", action="store_true", help="fail if a target is missed")


def run(options: argparse.Namespace) -> int:
    suites = all_suites()
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.json:
        print(", ".join(f"{name} {value}" for name, value in report.environment().items()))
    results: dict[str, list[Case | Goal]] = {}
    failed = False
    usual = [name for name, suite in suites.items() if not getattr(suite, "ONLY_BY_NAME", False)]
    for name in [options.suite] if options.suite else usual:
        try:
            results[name] = _measure(name, options)
        except (ImportError, OSError, RuntimeError) as error:
            if options.suite or options.traceback:
                raise
            print(f"opdeck: suite {name} did not run: {error}", file=sys.stderr)
            failed = True
            continue
        if not options.json:
            print(f"\n== {name} ==\n{report.as_text(results[name])}", flush=True)
        _save(name, results[name], options.out)
    if options.json:
        print(json.dumps(report.as_json(results), indent=2))
    missed = any(isinstance(r, Goal) and not r.met for found in results.values() for r in found)
    return int(failed or (options.strict and missed))


def _measure(name: str, options: argparse.Namespace) -> list[Case | Goal]:
    suite = all_suites()[name]
    defaults = argparse.ArgumentParser()
    if hasattr(suite, "add_arguments"):
        suite.add_arguments(defaults)
    torch.manual_seed(0)
    results: list[Case | Goal] = []
    print(f"{name}: starting", file=sys.stderr, flush=True)
    # The parser fills in only what the options lack.
    for result in suite.run(defaults.parse_args([], copy.copy(options))):
        if isinstance(result, Case):
            print(f"{name}: measured {result.name}", file=sys.stderr, flush=True)
        if isinstance(result, Case) or not options.quick:
            results.append(result)
    return results


def _save(name: str, results: list[Case | Goal], folder: Path) -> None:
    written = [folder / f"{name}.json"]
    document = json.dumps(report.as_json({name: results}), indent=2)
    written[0].write_text(document + "\n", encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        written.append(folder / f"{name}.png")
        report.draw_chart(name, results, written[1])
    else:
        print(f"{name}: a chart needs matplotlib (opdeck's 'bench' extra)", file=sys.stderr)
    print(f"{name}: wrote {' and '.join(map(str, written))}", file=sys.stderr)
