"""Build the ops' kernels into the cache, or compile their GPU code for a named architecture."""

import argparse
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

from opdeck._utils.text import format_table
from opdeck.op_builder import (
    KernelError,
    KernelFallbackWarning,
    OpBuilder,
    all_ops,
    create_op_builder,
)
from opdeck.op_builder.gpu import ahead_of_time

_SUMMARY_HEADER = ("op", "kernels", "most registers", "most spilled bytes")
_HEADER = ("op", "kernel", "call", "registers", "spilled bytes", "loads (bits)", "stores (bits)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops to build (default: all)")
    parser.add_argument(
        "--target", help="compile for cuda:80, cuda:90, hip:gfx942 or the like; needs no GPU"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where --target writes assembly and binaries"
    )


def run(options: argparse.Namespace) -> int:
    if (options.target is None) != (options.out is None):
        raise ValueError("--target and --out go together, as in --target cuda:90 --out kernels")
    builders = [create_op_builder(name) for name in options.ops] or list(all_ops().values())
    if options.target is not None:
        return _build_for_target(builders, options.target, options.out)
    built = [_build(builder) for builder in builders]
    return int(not all(built))


def _build(builder: OpBuilder) -> bool:
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelFallbackWarning)  # its reason is printed below
        kernel = builder.kernel()
    print(f"{builder.name}: {kernel} in {time.perf_counter() - start:.2f} s; {kernel.reason}")
    if any(verdict.is_fault for verdict in kernel.verdicts):
        return False
    return not ("reference" in kernel.operators.values() and kernel.set_aside)


def _build_for_target(builders: list[OpBuilder], target: str, folder: Path) -> int:
    architecture = ahead_of_time.Architecture.parse(target)
    folder.mkdir(parents=True, exist_ok=True)
    rows, summary, failed = [], [], False
    for builder in builders:
        try:
            artifacts = list(ahead_of_time.build(builder, architecture, folder))
        except KernelError as error:
            print(f"opdeck: {builder.name}: {error}", file=sys.stderr)
            failed = True
            continue
        print(f"{builder.name}: {len(artifacts) or 'no'} kernels for {target}", file=sys.stderr)
        if artifacts:
            registers = max(artifact.resources.registers for artifact in artifacts)
            spilled = max(artifact.resources.spilled_bytes for artifact in artifacts)
            summary.append([builder.name, str(len(artifacts)), str(registers), str(spilled)])
        for artifact in artifacts:
            used = artifact.resources
            figures = (used.registers, used.spilled_bytes, *map(_widths, (used.loads, used.stores)))
            rows.append([builder.name, artifact.kernel, artifact.call, *map(str, figures)])
    if rows:
        details = folder / f"resources-{architecture.name}.txt"
        details.write_text(format_table(_HEADER, rows) + "\n", encoding="utf-8")
        print(f"{format_table(_SUMMARY_HEADER, summary)}\n\n{details} has a row for each kernel.")
    return int(failed)


def _widths(instructions: Counter[int]) -> str:
    return " ".join(f"{instructions[bits]}x{bits}" for bits in sorted(instructions, reverse=True))
