"""Clients that leave or stall, requests that fail, and the server's start and end."""

import json
import socket
import sys
import threading
import time

import openai
import pytest
from serving import Running, save_tiny, serving, wait_until

from opdeck import get_accelerator
from opdeck.cli import main, make_parser
from opdeck.cli.serve import options_from
from opdeck.inject.batching.requests import Limits
from opdeck.serve import server as server_module
from opdeck.serve.api import exchange, planning
from opdeck.serve.options import Options

SMALL = Limits(max_batch=1, context=64, cache_tokens=256)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_it_waits_frees_its_place(server, stream):
    with server.held():
        connection = server.begin(n=3, stream=stream)
        server.wait_for(sequences=3, waiting=3)
        connection.close()
        server.wait_for(sequences=0, waiting=0)


@pytest.mark.parametrize("stream", [False, True])
def test_one_that_leaves_while_it_runs_frees_its_memory(server, stream, monkeypatch):
    engine, steps = server.model.engine, iter(range(6))
    step = engine.step
    monkeypatch.setitem(
        vars(engine), "step", lambda: step() if next(steps, None) else time.sleep(0.002) or []
    )
    connection = server.begin(n=2, max_tokens=400, stream=stream)
    server.wait_for(running=2, tokens_in_use=128)
    connection.close()
    server.wait_for(sequences=0, running=0, tokens_in_use=0)


def test_a_choice_that_has_met_its_stop_string_leaves_the_batch(server, monkeypatch):
    engine, steps = server.model.engine, iter(range(8))
    step = engine.step
    monkeypatch.setitem(
        vars(engine), "step", lambda: step() if next(steps, None) else time.sleep(0.002) or []
    )
    letters = {"logit_bias": {str(id): 100 for id in range(67, 93)}, "temperature": 0}
    starts = [server.complete(p, max_tokens=1, **letters).choices[0].text for p in ("A", "Snow")]
    steps = iter(range(3))
    assert starts[0] != starts[1]
    connection = server.begin(prompt=["A", "Snow"], stop=starts[0], max_tokens=400, **letters)
    wait_until(lambda: not steps.__length_hint__())
    server.wait_for(sequences=2, running=1, waiting=0)
    connection.close()


def test_one_that_stops_reading_is_dropped(server, monkeypatch):
    monkeypatch.setattr(exchange, "CLIENT_TIMEOUT_SECONDS", 0.5)
    # Or the system would buffer megabytes.
    server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection = server.begin(n=4, max_tokens=200, logprobs=20, stream=True)
    response = connection.getresponse()
    server.wait_for(sequences=0, running=0)
    monkeypatch.undo()
    assert server.complete().choices
    assert b"[DONE]" not in response.fp.read()
    connection.close()


def test_a_body_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr(exchange, "CLIENT_TIMEOUT_SECONDS", 0.05)
    assert server.ask("POST", "/v1/completions", b"{", content_length="2")[0] == 408


def test_slow_preparation_holds_nobody_up(server, monkeypatch):
    release, settings = threading.Event(), planning._settings

    def slow(model, language, body):
        assert not body.user or release.wait(60)
        return settings(model, language, body)

    monkeypatch.setattr(planning, "_settings", slow)
    connection = server.begin(user="slow")
    server.wait_for(sequences=1)
    assert server.complete().choices
    release.set()
    assert connection.getresponse().status == 200
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_harms_no_other(server, stream, monkeypatch, caplog):
    def failing(ids, scores):
        if ids.shape[1] > 10:
            raise RuntimeError("private \x1b[2J\ntext")
        return scores

    monkeypatch.setattr(planning, "penalties", lambda *_: failing)
    alone = server.complete(max_tokens=40, extra_body={"ignore_eos": True}).choices[0].text
    with server.held():
        other = server.begin(max_tokens=40, temperature=0)
        bad = server.begin(presence_penalty=1, stream=stream, n=2)
        server.wait_for(waiting=3)
    response = bad.getresponse()
    last = response.read().decode().strip().rpartition("data: ")[2]
    assert response.status == (200 if stream else 500)
    assert json.loads(last)["error"]["type"] == "server_error" and "private" not in last
    assert json.load(other.getresponse())["choices"][0]["text"] == alone
    assert r"RuntimeError: 'private \x1b[2J\ntext'" in caplog.text and "\x1b" not in caplog.text
    other.close()
    bad.close()


def test_stopping_finishes_what_has_begun(llama):
    with serving(llama, limits=SMALL) as server:
        with server.held():
            begun = [server.begin(), server.begin(stream=True)]
            server.wait_for(waiting=2)
            server.server.stop()
            status, health, _ = server.ask("GET", "/health")
            assert (status, health["status"]) == (503, "stopping")
            with pytest.raises(openai.InternalServerError, match="stopping") as refusal:
                server.complete()
            assert refusal.value.status_code == 503
        assert json.load(begun[0].getresponse())["usage"]["completion_tokens"] == 16
        assert begun[1].getresponse().read().endswith(b"data: [DONE]\n\n")
        assert server.ended.get(timeout=60) is None
    for connection in begun:
        connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_fails_tells_its_clients_and_ends_the_server(llama, caplog, stream):
    with serving(llama, limits=SMALL) as server:
        server.model.engine.step = lambda: 1 / 0
        with pytest.raises(openai.APIError, match="the model has failed"):
            list(server.complete(stream=stream))
        assert isinstance(server.ended.get(timeout=60).__cause__, ZeroDivisionError)
    assert "ZeroDivisionError" in caplog.text


def test_so_does_a_device_that_a_request_has_left_broken(llama, monkeypatch):
    with serving(llama, limits=SMALL) as server:
        monkeypatch.setattr(planning, "penalties", lambda *_: lambda ids, scores: 1 / 0)
        monkeypatch.setattr(get_accelerator(), "synchronize", lambda: [].pop())
        with pytest.raises(openai.InternalServerError, match="the model has failed"):
            server.complete(presence_penalty=1)
        assert isinstance(server.ended.get(timeout=60).__cause__, IndexError)


def test_it_answers_while_it_loads_and_frees_its_port_if_that_fails(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(server_module, "open_model", lambda _: release.wait(60) / 0)
    running = Running(Options("model", "tiny", port=0))
    assert running.ask("GET", "/health")[:2] == (503, {"status": "loading", "sequences": 0})
    assert running.ask("POST", "/v1/completions", "{}")[0] == 503
    release.set()
    assert isinstance(running.ended.get(timeout=60), ZeroDivisionError)
    assert running.server._listener.fileno() == -1


def test_tokens_are_not_held_back_for_a_fuller_packet(server):
    server.complete()
    for connection in server.server._http.server_state.connections.copy():
        accepted = connection.transport.get_extra_info("socket")
        if accepted.fileno() != -1 and accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY):
            return
    pytest.fail("no connection has TCP_NODELAY")


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("BertForSequenceClassification", {}, "neither generates from text nor embeds"),
        ("LlamaModel", {}, "neither generates from text nor embeds"),
        ("BertModel", {"kv_cache_dtype": "int8"}, "--kv-cache-dtype needs a model that generates"),
        ("BertModel", {"limits": Limits(context=513)}, "the model has 512 positions"),
        ("RobertaModel", {"limits": Limits(context=512)}, "the model has 511 positions"),
    ],
)
def test_what_is_refused_before_the_weights_are_read(architecture, options, message, tmp_path):
    save_tiny(tmp_path, architecture)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message), serving(tmp_path, **options):
        pass


@pytest.fixture
def refusal(capsys, monkeypatch, tmp_path):
    """Of the command, on a folder that holds no model."""
    monkeypatch.delenv("OPDECK_API_KEY", raising=False)
    monkeypatch.setattr("opdeck.cli.serve.quiet_transformers", lambda: None)

    def run(*arguments):
        assert main(["serve", str(tmp_path), *map(str, arguments)]) == 1
        return capsys.readouterr().err

    return run


def test_a_busy_port_fails_before_the_model_is_opened(refusal, server):
    assert f"cannot listen on 127.0.0.1:{server.port}" in refusal("--port", server.port)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_other_addresses_need_a_key(refusal, host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
    assert "needs an API key" in refusal("--host", host)


@pytest.mark.parametrize("key", ["", " "])
def test_an_empty_key_is_refused_on_loopback_too(refusal, key, monkeypatch):
    assert "an API key is one or more" in refusal("--port", 0, "--api-key", key)
    monkeypatch.setenv("OPDECK_API_KEY", key)
    assert "OPDECK_API_KEY is empty" in refusal("--port", 0)


def test_names_must_differ(refusal, tmp_path):
    (tmp_path / "adapter_config.json").touch()
    adapter = ("--adapter", f"a={tmp_path}")
    assert "two adapters have the same name" in refusal(*adapter, *adapter)
    assert "a names both" in refusal(*adapter, "--served-name", "a")


@pytest.mark.parametrize("package", ["fastapi", "uvicorn", "llguidance"])
def test_it_names_its_extra(refusal, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert "'serve' extra" in refusal()


def test_the_command_line_reaches_the_options(monkeypatch):
    monkeypatch.setenv("OPDECK_API_KEY", "Key\r\n")
    line = "serve a/b --context 9 --max-batch 2 --cache-tokens 99 --max-queue 0 --max-body-bytes 5"
    options = options_from(make_parser().parse_args(line.split()))
    limits = Limits(max_batch=2, context=9, cache_tokens=99)
    assert options == Options(
        "a/b", "a/b", "127.0.0.1", 8000, "Key", limits=limits, max_queue=0, max_body_bytes=5
    )
