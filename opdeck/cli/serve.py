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
    add = parser.add_argument
    add("model", help="a hub name, a folder or a GGUF file")
    add("--host", default=Options.host, help="default: %(default)s; any other may need an API key")
    add("--port", type=port, default=Options.port, help="default: %(default)s; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"default: {KEY_VARIABLE}, which ps does not show")
    add("--served-name", metavar="NAME", help="what requests call the model; default: as given")
    add("--quantize", choices=MODES, help="default: as it is stored")
    add("--kv-cache-dtype", choices=CACHE_TYPES, help="default: the model's dtype")
    add(
        "--adapter",
        type=_named_adapter,
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="a peft adapter, which a request chooses as the model NAME; may be repeated",
    )

    add = parser.add_argument_group("limits").add_argument
    for flag, meaning in {
        "--context": "tokens of a prompt and its answer; default: as the model and memory allow",
        "--max-batch": "sequences that run together; default: to suit the device",
        "--cache-tokens": "tokens of all requests and cached prefixes; default: to suit the memory",
    }.items():
        add(flag, type=positive_int, metavar="N", help=meaning)
    add(
        "--max-queue",
        type=non_negative_int,
        metavar="N",
        help=f"sequences that may wait; default: {COMPLETION_QUEUE}, "
        f"or {EMBEDDING_QUEUE} for an encoder",
    )
    add(
        "--max-body-bytes",
        type=positive_int,
        default=MAX_BODY_BYTES,
        metavar="N",
        help="the size of a request; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    if _ranks() > 1:
        return _run_on_ranks(arguments)
    options = options_from(arguments)
    server = _server_class()(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # no request has begun yet
    with progress_on_a_terminal():
        server.run(lambda model: _begin(server, model))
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
    """An error that keeps the server from starting reaches all ranks, and the first reports it."""
    world = World()
    try:
        with world.together():
            server_class = _server_class()
        with world.together():
            options = options_from(arguments)
            server = server_class(options) if world.is_first else None
        if server is not None:
            with progress_on_a_terminal():
                server.run(lambda model: _begin(server, model), world)
            return 0
        from opdeck.serve.loading import Generator, open_model

        with world.together(), torch.no_grad():
            model = open_model(options)
            _settle_in(lambda: setattr(world, "is_told_to_stop", True))
    except Exception as error:
        # The launcher stops all ranks once one has ended, and this one has yet to say why.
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
        if not key:  # a secret that has failed to arrive would leave it open behind a proxy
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


def _settle_in(stop: Callable[[], object]) -> None:
    """For a process that has loaded its model. The first signal calls `stop`."""
    # A full collection over torch's and transformers' objects would pause every client.
    gc.collect()
    gc.freeze()
    # A step takes the GIL many times, and would wait 5 ms for each while a long chat is rendered.
    sys.setswitchinterval(0.0005)

    def handle(*_: object) -> None:
        # Not the default action, which the first process of a container does not have.
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: os._exit(128 + received))
        stop()

    for number in _SIGNALS:
        signal.signal(number, handle)


def _begin(server: Server, model: Served) -> None:
    def stop() -> None:
        server.stop()
        with contextlib.suppress(OSError):  # unbuffered, since a handler may interrupt a print
            os.write(sys.stderr.fileno(), b"Finishing open requests. A second signal ends them.\n")

    _settle_in(stop)
    device = opdeck.get_accelerator().current_device_name()
    lines = {
        "models": ", ".join(model.names),
        "device": f"{device}, {torch.get_num_threads()} threads"
        + f", {_ranks()} ranks" * (_ranks() > 1),
        "path": model.path,
        "limits": f"a context of {model.context} tokens, a batch of {model.max_batch}, "
        f"a queue of {model.max_queue}",
        "ready": f"{server.url}/v1",
    }
    for name, value in lines.items():
        print(f"{name + ':':<8}{value}", flush=True)
