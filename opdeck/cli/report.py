"""Show which backend and which kernels were chosen, and why."""

import argparse
import json
import warnings
from dataclasses import asdict
from typing import Any

import torch

import opdeck
from opdeck._utils.text import format_table
from opdeck.accelerator import backend_report, get_accelerator
from opdeck.op_builder import KernelFallbackWarning, OpBuilder, all_ops, check_kernel
from opdeck.op_builder.build.cache import cache_root
from opdeck.op_builder.gpu.tuning.records import records_of
from opdeck.op_builder.selection.registry import broken_ops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify",
        action="store_true",
        help="build every op, check all its samples, and exit with 1 if one fails",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON instead of tables. Each of its `backends` has `available` and `reason`, "
        "and each of its `ops` has `kernel`, `ok`, `reason` and `operators`",
    )


def run(options: argparse.Namespace) -> int:
    accelerator = get_accelerator()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelFallbackWarning)  # the report gives each reason
        ops = {name: _describe(builder, options.verify) for name, builder in all_ops().items()}
    for name, cause in broken_ops().items():
        key = f"{name} (outside)" if name in ops else name
        reason = f"it cannot be loaded: {cause}"
        ops[key] = {"kernel": None, "ok": False, "reason": reason, "operators": {}}
    report = {
        "opdeck": opdeck.__version__,
        "torch": torch.__version__,
        "cache": str(cache_root()),
        "accelerator": accelerator.name,
        "backends": {
            name: {"available": status.available, "reason": status.reason}
            for name, status in backend_report().items()
        },
        "ops": ops,
        "tuning": [
            {"op": name, "chosen": record.chosen, **asdict(record)}
            for name, builder in all_ops().items()
            for record in records_of(builder)
        ],
    }
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return int(options.verify and not all(op["ok"] for op in ops.values()))


def _describe(builder: OpBuilder, verify: bool) -> dict[str, Any]:
    answer = builder.is_compatible()
    ok, reason, operators = bool(answer), answer.reason, answer.operators
    verdicts = answer.verdicts
    try:
        if verify:
            kernel = builder.kernel()
            operators, verdicts = kernel.operators, kernel.verdicts
            summary, *details = kernel.reason.split("\n")
            reason = "\n".join(
                [f"{summary}; {check_kernel(builder, kernel)} samples right", *details]
            )
            ok = True
    except Exception as error:  # one op's failure must not hide the others
        ok, reason = False, str(error)
    names = sorted(set(operators.values()), key=lambda name: name in ("reference", "none"))
    # The kernel that takes a faulty one's place would pass.
    ok = ok and "none" not in names and not any(verdict.is_fault for verdict in verdicts)
    return {"kernel": " + ".join(names) or None, "ok": ok, "reason": reason, "operators": operators}


def _as_text(report: dict[str, Any]) -> str:
    def state(name: str, available: bool) -> str:
        return "chosen" if name == report["accelerator"] else "available" if available else "no"

    backends = [
        [name, state(name, backend["available"]), backend["reason"]]
        for name, backend in report["backends"].items()
    ]
    ops, details = [], []
    for name, op in report["ops"].items():
        summary, _, rest = op["reason"].partition("\n")
        ops.append([name, op["kernel"] or "none", "ok" if op["ok"] else "FAILED", summary])
        if rest:
            details.append(f"{name}:\n{rest}")
    heading = "opdeck {opdeck}, torch {torch}\naccelerator: {accelerator}\ncache: {cache}"
    backend_table = format_table(["backend", "state", "why"], backends)
    op_table = format_table(["op", "kernel", "state", "why"], ops)
    if report["tuning"]:
        rows = list(map(_tuning_row, report["tuning"]))
        details.insert(0, format_table(["tuned operator", "shapes", "chosen", "tried"], rows))
    return "\n\n".join([heading.format(**report), backend_table, op_table, *details])


def _tuning_row(record: dict[str, Any]) -> list[str]:
    tried = [f"{name}: {1e6 * seconds:.1f} us" for name, seconds in record["seconds"].items()]
    tried += [f"{name}: {why}" for name, why in record["set_aside"].items()]
    return [record["operator"], record["shapes"], record["chosen"], "; ".join(tried)]
