"""`opdeck serve` under load on the CPU, beside llama-server. It runs only when it is named.

Both run as subprocesses on loopback, with torch's number of threads. Without llama-server,
opdeck is measured alone. It needs the serve and gguf extras.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import opdeck
from opdeck._utils.argument_types import positive_float
from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.engines.llama_cpp import find_program
from opdeck.bench.results import Case, Goal
from opdeck.bench.serving import race, soak
from opdeck.bench.serving.models import MODELS, prepare
from opdeck.bench.serving.prompts import Prompts
from opdeck.integrations.transformers.running.console import quiet_transformers

ONLY_BY_NAME = True
_SOAK = "soak"
_ROUNDS, _ROUNDS_AT_REAL_SIZES, _QUICK_TOKENS = 5, 3, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        help="a hub name or a folder, which runs in int8, or 1B, 3B or 8B for random weights in "
        "Q4_K_M; may be repeated (default: SmolLM2-135M-Instruct, and 1B too, but for the soak)",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=[*race.WORKLOADS, _SOAK],
        help="`one` or `eight` greedy clients, eight that are `sampling`, the first token after "
        "a cached `prefix`, or a `soak` test under 64 clients that checks each answer and the "
        "server's memory; may be repeated (default: all but the soak)",
    )
    parser.add_argument(
        "--minutes",
        type=positive_float,
        default=10,
        help="the soak's length (default: %(default)s)",
    )
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="FOLDER", help="where llama-server is (default: PATH)"
    )


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    if get_accelerator().device_type != "cpu":
        raise RuntimeError("this suite measures the CPU: set DS_ACCELERATOR=cpu")
    quiet_transformers()
    require("h11", "serve")
    chosen = options.only or race.WORKLOADS
    works = [work for name, work in race.WORKLOADS.items() if name in chosen]
    if options.quick:
        works = [work._replace(new_tokens=min(work.new_tokens, _QUICK_TOKENS)) for work in works]
    program = _find_peer(options.llama_cpp) if works else None
    for source in options.model or (MODELS if works and not options.quick else MODELS[:1]):
        with tempfile.TemporaryDirectory() as folder:
            model = prepare(source, Path(folder))
            prompts = Prompts(opdeck.load_tokenizer(model.path))
            rounds = _ROUNDS_AT_REAL_SIZES if model.is_random else _ROUNDS
            if options.quick:
                rounds = 1
            if works:
                yield from race.run(model, prompts, works, rounds, program, Path(folder))
            if _SOAK in chosen:
                yield from soak.run(model, prompts, 60 * options.minutes)


def _find_peer(folder: Path | None) -> str | None:
    try:
        return find_program(race.PEER, folder)
    except FileNotFoundError as error:
        print(f"serve: opdeck is measured alone, with no target: {error}", file=sys.stderr)
        return None
