"""Run a script under DeepSpeed's launcher, with opdeck's bridge in every rank."""

import argparse
import importlib
import os

from opdeck.accelerator import get_accelerator
from opdeck.integrations import deepspeed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="[OPTIONS] SCRIPT ARGS",
        help="the launcher's options (all but --no_python), the script and its arguments",
    )
    parser.prefix_chars = "\0"  # every option is the launcher's or the script's


def run(options: argparse.Namespace) -> int:
    deepspeed.install()
    runner = importlib.import_module("deepspeed.launcher.runner")
    job = runner.parse_args(options.words)
    if job.no_python:
        raise ValueError("--no_python leaves no interpreter to install the bridge in")
    if not job.module and not os.path.exists(job.user_script):
        raise FileNotFoundError(f"there is no script {job.user_script}")
    if get_accelerator().device_type == "cpu" and job.num_gpus > 0:
        os.environ["LOCAL_SIZE"] = str(job.num_gpus)  # one CPU is room for any number of ranks
    # The launcher starts a process of its own, which would refuse a name that only opdeck knows.
    backend = get_accelerator().name if os.environ.pop("DS_ACCELERATOR", "") else "detected"
    settings = options.words[: len(options.words) - len(job.user_args) - 1]
    rank = [f"{deepspeed.__name__}.rank", backend, "module" if job.module else "script"]
    runner.main([*settings, "--module", *rank, job.user_script, *job.user_args])
    return 0
