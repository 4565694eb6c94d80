"""Serve a model to many clients at once, behind the OpenAI API."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

import opdeck
from opdeck._utils.argument_types import non_negative_int, port, positive_int
from opdeck._utils.imports import require
from opdeck.inject.batching.requests import Limits
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.running.console import (
    progress_on_a_terminal,
    quiet_transformers,
)
from opdeck.ops.attention.functions import CACHE_TYPES
from opdeck.parallel.agreement.failures import RanksPartedError
from opdeck.serve.options import (
    COMPLETION_QUEUE,
    EMBEDDING_QUEUE,
    KEY_VARIABLE,
    MAX_BODY_BYTES,
    Options,
)
from opdeck.serve.ranks import World

from .arguments import adapter_source, model_source

if TYPE_CHECKING:
    from opdeck.serve.loading import Served
    from opdeck.serve.server import Server

_PACKAGES = ("fastapi", "uvicorn", "jinja2", "llguidance")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a hub name, a folder or a GGUF file of a model that generates or embeds text"
    )
    parser.add_argument(
        "--host",
        default=Options.host,
        help="the address to listen on; any but a loopback address needs an API key "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--port",
        type=port,
        default=Options.port,
        help="the port to listen on; 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help="the bearer token that clients must send to every route but /health "
        f"(default: the variable {KEY_VARIABLE}, which is safer, since ps shows arguments)",
    )
    parser.add_argument(
        "--served-name",
        metavar="NAME",
        help="the name by which requests select the model (default: the model argument as given)",
    )
    parser.add_argument(
        "--quantize",
        choices=MODES,
        help="quantize the weights while loading them (default: keep them as they are stored)",
    )
    parser.add_argument(
        "--kv-cache-dtype",
        choices=CACHE_TYPES,
        help="the dtype of the KV cache; a smaller one holds more tokens in the same memory "
        "(default: the model's dtype)",
    )
    parser.add_argument(
        "--adapter",
        type=_named_adapter,
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="also serve the peft adapter in this folder or hub repository as the model NAME, with "
        "its own tokenizer if it has one; may be repeated. An adapter that changes the base "
        "model's weights, as PiSSA does, is refused",
    )

    limits = parser.add_argument_group("limits")
    limits.add_argument(
        "--context",
        type=positive_int,
        metavar="N",
        help="the most tokens in a prompt and its completion together "
        "(default: what the model and the memory allow)",
    )
    limits.add_argument(
        "--max-batch",
        type=positive_int,
        metavar="N",
        help="the most sequences in one forward pass (default: chosen for the device)",
    )
    limits.add_argument(
        "--cache-tokens",
        type=positive_int,
        metavar="N",
        help="the size of the KV cache in tokens, which all running requests and cached prefixes "
        "share (default: chosen from the free memory)",
    )
    limits.add_argument(
        "--max-queue",
        type=non_negative_int,
        metavar="N",
        help="the most sequences that wait for a place in the batch before requests get status "
        "429; each choice of each prompt counts as one, and so does each text to embed "
        f"(default: {COMPLETION_QUEUE}, or {EMBEDDING_QUEUE} for an embedding model)",
    )
    limits.add_argument(
        "--max-body-bytes",
        type=positive_int,
        default=MAX_BODY_BYTES,
        metavar="N",
        help="the largest request body; a larger one gets status 413 (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    if _ranks() > 1:
        return _run_on_ranks(arguments)
    options = options_from(arguments)
    server = _server_class()(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # no request has begun yet
    with progress_on_a_terminal():
        server.run(lambda model: _announce(server, model))
    return 0


def _ranks() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


def _server_class() -> type[Server]:
    for package in _PACKAGES:
        require(package, "serve")
    quiet_transformers()
    from opdeck.serve.server import Server

    return Server


def _run_on_ranks(arguments: argparse.Namespace) -> int:
    """Serve under torchrun. A startup error is raised on every rank, and rank 0 reports it."""
    world = World()
    try:
        with world.together():
            server_class = _server_class()
        with world.together():
            options = options_from(arguments)
            server = server_class(options) if world.is_first else None
        if server is not None:
            with progress_on_a_terminal():
                server.run(lambda model: _announce(server, model), world)
            return 0
        from opdeck.serve.loading import Generator, open_model

        with world.together(), torch.no_grad():
            model = open_model(options)
            _prepare_process(lambda: setattr(world, "stop_requested", True))
    except Exception as error:
        # torchrun terminates all ranks once one has exited, possibly before the error is printed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if world.is_first or isinstance(error, RanksPartedError):
            raise
        return 1
    assert isinstance(model, Generator)
    world.follow(model.engine)
    return 0


def options_from(arguments: argparse.Namespace) -> Options:
    adapters = {name: adapter_source(folder) for name, folder in arguments.adapter}
    if len(adapters) < len(arguments.adapter):
        raise ValueError("two adapters have the same name")
    key = arguments.api_key
    if key is None and KEY_VARIABLE in os.environ:
        key = os.environ[KEY_VARIABLE].strip()
        if not key:  # a missing secret must not leave the server open behind a proxy
            raise ValueError(f"{KEY_VARIABLE} is empty: set it to a key, or unset it")
    return Options(
        model_source(arguments.model),
        arguments.model if arguments.served_name is None else arguments.served_name,
        host=arguments.host,
        port=arguments.port,
        api_key=key,
        quantize=arguments.quantize,
        kv_cache_dtype=arguments.kv_cache_dtype,
        adapters=adapters,
        limits=Limits(arguments.max_batch, arguments.context, arguments.cache_tokens),
        max_queue=arguments.max_queue,
        max_body_bytes=arguments.max_body_bytes,
        ranks=_ranks(),
    )


def _named_adapter(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"{text} is not of the form NAME=FOLDER")
    return name, folder


def _prepare_process(stop: Callable[[], object]) -> None:
    """Tune the interpreter once the model has loaded. The first signal then calls `stop`."""
    # A full collection over torch's and transformers' objects would pause every client.
    gc.collect()
    gc.freeze()
    # A step takes the GIL many times, and would wait 5 ms for each while a long chat is rendered.
    sys.setswitchinterval(0.0005)

    def handle(*_: object) -> None:
        # A second signal exits explicitly, since PID 1 of a container has no default action.
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: os._exit(128 + received))
        stop()

    for number in _SIGNALS:
        signal.signal(number, handle)


def _announce(server: Server, model: Served) -> None:
    def stop() -> None:
        server.stop()
        with contextlib.suppress(OSError):  # unbuffered, since a handler may interrupt a print
            os.write(sys.stderr.fileno(), b"Finishing open requests. A second signal ends them.\n")

    _prepare_process(stop)
    device = f"{opdeck.get_accelerator().current_device_name()}, {torch.get_num_threads()} threads"
    if _ranks() > 1:
        device += f", {_ranks()} ranks"
    lines = {
        "models": ", ".join(model.names),
        "device": device,
        "path": model.path,
        "limits": f"a context of {model.context} tokens, a batch of {model.max_batch}, "
        f"a queue of {model.max_queue}",
        "ready": f"{server.url}/v1",
    }
    for name, value in lines.items():
        print(f"{name + ':':<8}{value}", flush=True)
