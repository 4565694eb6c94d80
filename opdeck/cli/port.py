"""List the CUDA-only code in Python files, or rewrite it for any device."""

import argparse
import gc
import platform
import sys
from pathlib import Path

from opdeck._utils.imports import require

_CLEAN, _USES_LEFT, _TROUBLE = 0, 1, 2
_BY_HAND = (
    "Make the edit where the code can run on any device: the new condition is true on a CPU too.\n"
    "Where it needs CUDA, end the line with `# opdeck: ignore`. Then run --fix again."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="Python files, or folders to search"
    )
    parser.add_argument("--fix", action="store_true", help="rewrite what is safe to, list the rest")
    parser.epilog = (
        "A line with `# opdeck: ignore` is left alone. The exit status is 0 if no use is left, "
        "1 if some are, and 2 if a file could not be read, parsed or written."
    )


def run(options: argparse.Namespace) -> int:
    try:
        require("libcst", "port")
        from opdeck.port import files

        paths = files.files_in(options.paths)
    except (ImportError, OSError) as error:
        print(f"opdeck: {error}", file=sys.stderr)
        return _TROUBLE
    gc.freeze()  # or each collection among the syntax trees walks all of torch too
    survey = files.survey(paths)
    fixed = changed = safe = left = failed = 0
    for path in paths:
        try:
            ported = files.port_file(path, survey, fix=options.fix)
        except files.FAULTS as error:
            print(f"opdeck: {path}: {_explain(error)}", file=sys.stderr)
            failed += path.suffix.lower() != files.NOTEBOOK or path in options.paths
            continue
        for line, column, code, replacement, reason in ported.findings:
            note = f"  [by hand: {reason}]" if reason else ""
            print(f"{path}:{line}:{column}: {code} -> {replacement}{note}")
            safe, left = safe + (not reason), left + bool(reason)
        fixed, changed = fixed + ported.fixed, changed + bool(ported.fixed)
    done = (
        f"{fixed} rewritten in {_files(changed)}" if options.fix else f"{safe} that --fix rewrites"
    )
    summary = f"CUDA-only uses in {_files(len(paths))}: {done}, {left} to port by hand"
    print(summary + (f"; {_files(failed)} left untouched" if failed else ""), file=sys.stderr)
    if left:
        print(_BY_HAND, file=sys.stderr)
    if failed:
        return _TROUBLE
    return _USES_LEFT if safe or left else _CLEAN


def _files(count: int) -> str:
    return f"{count} file{'' if count == 1 else 's'}"


def _explain(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        line = f"line {error.lineno}: " if error.lineno else ""
        return f"Python {platform.python_version()} cannot parse it: {line}{error.msg}"
    if isinstance(error, (MemoryError, RecursionError)):
        return "its code is nested too deeply to be read"
    return getattr(error, "strerror", None) or str(error)
