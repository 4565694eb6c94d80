"""The `opdeck` command."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence

import opdeck

from . import bench, build, deepspeed, new, port, quantize, report, run, serve

__all__ = ["main"]

_COMMANDS = {
    "report": report,
    "build": build,
    "port": port,
    "new": new,
    "run": run,
    "serve": serve,
    "quantize": quantize,
    "bench": bench,
    "deepspeed": deepspeed,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opdeck", description=opdeck.__doc__)
    parser.add_argument("--version", action="version", version=f"opdeck {opdeck.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    return parser


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError as error:
        if error.errno == errno.EINVAL:  # Windows' word for a closed pipe
            raise BrokenPipeError from error
        raise


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character shows its code
        sys.stdout.reconfigure(errors="backslashreplace")
    options = None
    try:
        try:
            options = make_parser().parse_args(arguments)
            return _COMMANDS[options.command].run(options)
        finally:
            _flush()  # now, while a closed pipe can still be caught
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if options and options.traceback:
            raise
        is_explained = isinstance(error, (ImportError, OSError, RuntimeError, ValueError))
        message = str(error).removeprefix("opdeck: ") if is_explained else repr(error)
        print(f"opdeck: {message}", file=sys.stderr)
        return 1
