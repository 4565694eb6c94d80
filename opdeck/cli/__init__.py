"""The `opdeck` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import opdeck

from . import _bench, _build, _report, _run

__all__ = ["main"]

_COMMANDS = {"report": _report, "build": _build, "run": _run, "bench": _bench}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opdeck", description=opdeck.__doc__)
    parser.add_argument("--version", action="version", version=f"opdeck {opdeck.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _COMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ImportError, LookupError, OSError, RuntimeError, ValueError) as error:
        if options.traceback:
            raise
        print(f"opdeck: {str(error).removeprefix('opdeck: ')}", file=sys.stderr)
        return 1
