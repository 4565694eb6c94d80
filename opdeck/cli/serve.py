"""Serve a model to many clients at once, behind the OpenAI API."""

from __future__ import annotations

import argparse
import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

import torch

import opdeck
from opdeck._utils.imports import require
from opdeck.bench.tasks import progress_on_a_terminal, quiet_transformers
from opdeck.inject.batching.requests import Limits
from opdeck.inject.quantize.planning import MODES
from opdeck.ops.attention.functions import CACHE_TYPES
from opdeck.serve.options import (
    COMPLETION_QUEUE,
    EMBEDDING_QUEUE,
    KEY_VARIABLE,
    MAX_BODY_BYTES,
    Options,
)

from .arguments import adapter_source, model_source, non_negative_int, port, positive_int

if TYPE_CHECKING:
    from opdeck.serve.loading import Served
    from opdeck.serve.server import Server

_PACKAGES = ("fastapi", "uvicorn", "jinja2", "llguidance", "transformers")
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
    options = options_from(arguments)
    for package in _PACKAGES:
        if package == "transformers":
            quiet_transformers()
        require(package, "serve")
    from opdeck.serve.server import Server

    server = Server(options)
    with progress_on_a_terminal():
        server.run(lambda model: _begin(server, model))
    return 0


def options_from(arguments: argparse.Namespace) -> Options:
    adapters = {name: adapter_source(folder) for name, folder in arguments.adapter}
    if len(adapters) < len(arguments.adapter):
        raise ValueError("two adapters have the same name")
    key = arguments.api_key
    if key is None:
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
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
    )


def _named_adapter(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"{text} is not of the form NAME=FOLDER")
    return name, folder


def _begin(server: Server, model: Served) -> None:
    # A full collection over torch's and transformers' objects would pause every client.
    gc.collect()
    gc.freeze()

    def stop(*_: object) -> None:
        for number in _SIGNALS:  # the next one ends the process, even inside a kernel
            signal.signal(number, signal.SIG_DFL)
        server.stop()
        os.write(sys.stderr.fileno(), b"Finishing open requests. A second signal ends them.\n")

    for number in _SIGNALS:
        signal.signal(number, stop)
    device = opdeck.get_accelerator().current_device_name()
    lines = {
        "models": ", ".join(model.names),
        "device": f"{device}, {torch.get_num_threads()} threads",
        "path": model.path,
        "limits": f"a context of {model.context} tokens, a batch of {model.max_batch}, "
        f"a queue of {model.max_queue}",
        "ready": f"{server.url}/v1",
    }
    for name, value in lines.items():
        print(f"{name + ':':<8}{value}", flush=True)
