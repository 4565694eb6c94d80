"""Starts a server on loopback with torch's number of threads, and stops it whatever happens."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .client import HOST, Body, exchange_all
from .replies import Reply, ReplyError, read_json, read_stream

_START_SECONDS, _STOP_SECONDS = 900, 10  # a first start builds the kernels
# These would give a server a key, another address, or settings that the other lacks.
_UNWANTED_VARIABLES = ("LLAMA_", "AIP_", "OPDECK_API_KEY")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class Server(NamedTuple):
    port: int
    pid: int
    model: str  # the name that its requests give

    def stream(self, bodies: Sequence[Body]) -> list[Reply]:
        """Sends the requests concurrently, each as a stream."""
        whole = [{"model": self.model, **body, **STREAM} for body in bodies]
        return [read_stream(exchange) for exchange in exchange_all(self.port, whole)]

    def health(self) -> Any:
        return _get(self.port, "/health")


def opdeck_server(source: Path, *options: object) -> AbstractContextManager[Server]:
    return running("opdeck serve", [sys.executable, "-m", "opdeck", "serve", source, *options])


def llama_server(
    program: str, file: Path, slots: int, context: int, *options: object
) -> AbstractContextManager[Server]:
    """`context` is the number of tokens in each slot."""
    command = [
        *(program, "--model", file, "--threads", torch.get_num_threads()),
        *("--parallel", slots, "--ctx-size", slots * context, "--cont-batching", "--cache-prompt"),
        *("--cache-ram", 0),  # only the slots cache prompts, so no time goes into copying them
        *("--samplers", "top_k;temperature;top_p"),  # as transformers filters, with no min-p
        *("--spec-type", "none", "--no-webui", "--log-verbosity", 1, "--offline"),
    ]
    return running("llama-server", [*command, *options])


@contextlib.contextmanager
def running(name: str, command: Sequence[object]) -> Iterator[Server]:
    """Runs the command with `--host` and `--port`, and yields once the server is healthy."""
    port = _free_port()
    with tempfile.TemporaryFile() as log, _exiting_cleanly_on_sigterm():
        process = subprocess.Popen(
            [*map(str, command), "--host", HOST, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_environment(),
        )
        try:
            _wait_until_healthy(name, process, port)
            yield Server(port, process.pid, _get(port, "/v1/models")["data"][0]["id"])
        except (OSError, RuntimeError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # its connections close a moment before it has ended
            if (status := process.poll()) is None:
                raise
            log.seek(0)
            said = log.read()[-1000:].decode(errors="replace").strip()
            raise RuntimeError(f"{name} ended with status {status}: {said}") from error
        finally:
            _stop(process)


def _environment() -> Mapping[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_UNWANTED_VARIABLES)}
    return kept | _OFFLINE | {"OMP_NUM_THREADS": str(torch.get_num_threads())}


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _get(port: int, path: str) -> Any:
    return read_json(exchange_all(port, [None], path)[0])


def _wait_until_healthy(name: str, process: "subprocess.Popen[bytes]", port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError, ReplyError):
            _get(port, "/health")
            return
        time.sleep(0.1)
    raise TimeoutError(f"{name} was not ready within {_START_SECONDS} s")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _exiting_cleanly_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once, which would leave the server running."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
