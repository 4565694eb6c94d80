"""Writing and reading tensors past the page cache, beside DeepSpeed's libaio op."""

import argparse
import contextlib
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from opdeck.bench.results import OURS, Case, Goal, with_goal
from opdeck.integrations.deepspeed.extensions.files import aio_handle
from opdeck.io import locked_empty
from opdeck.testing.timing import race

# Block size, queue depth, single submit, overlapped events and threads.
_SETTINGS = {"default": (1 << 20, 8, False, True, 1), "deep": (1 << 20, 32, False, True, 4)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    handles = {OURS: aio_handle(*_SETTINGS["default"]), **({} if options.quick else _peers())}
    for count, mebibytes in ((2, 1),) if options.quick else ((1, 256), (32, 4)):
        data = locked_empty(count, mebibytes << 18).normal_()
        back = locked_empty(*data.shape)
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            calls = {name: partial(_move, h, Path(folder, name)) for name, h in handles.items()}
            for name, call in calls.items():
                call(data, "write")
                call(back.zero_(), "read")
                if not back.equal(data):
                    raise RuntimeError(f"{name} did not read back what it wrote")
            for way, tensor in (("write", data), ("read", back)):
                times = race(
                    {k: partial(c, tensor, way) for k, c in calls.items()}, options.seconds
                )
                case = Case(f"{way} {count} × {mebibytes} MiB", times)
                yield from with_goal(case, "DeepSpeed", 1.0)


def _move(handle: aio_handle, stem: Path, tensors: Tensor, way: str) -> int:
    for number, tensor in enumerate(torch.unbind(tensors)):
        getattr(handle, f"async_p{way}")(tensor, f"{stem}{number}", 0)
    return int(handle.wait())


def _peers() -> dict[str, aio_handle]:
    """None without DeepSpeed, or without libaio's headers."""
    if not importlib.util.find_spec("deepspeed"):
        return {}
    with contextlib.redirect_stdout(sys.stderr):
        builder = importlib.import_module("deepspeed.ops.op_builder.cpu.async_io").AsyncIOBuilder()
        if not builder.is_compatible():
            return {}
        op = builder.load()
    return {f"DeepSpeed, {name}": op.aio_handle(*each) for name, each in _SETTINGS.items()}
