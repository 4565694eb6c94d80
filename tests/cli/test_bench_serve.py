"""The client and the arithmetic of `opdeck bench serve`."""

import json
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import opdeck
from opdeck.bench.engines import random_files
from opdeck.bench.engines.vocabulary import made_up_tokenizer
from opdeck.bench.results import Case, Goal
from opdeck.bench.serving import checks, load_generator, race, soak
from opdeck.bench.serving.client import HOST, Client, Exchange
from opdeck.bench.serving.prompts import Prompts
from opdeck.bench.serving.replies import Reply, ReplyError, latencies, read_stream
from opdeck.bench.serving.servers import running
from opdeck.bench.suites import serve
from opdeck.cli import main

ECHO = [sys.executable, Path(__file__).with_name("echo_server.py")]
HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
IDLE = {"running": 0, "waiting": 0, "tokens_in_use": 0}


@pytest.fixture(scope="module")
def echo():
    with running("echo", ECHO) as server:
        yield server


def chat(text):
    return [{"role": "user", "content": text}]


def chunk(content):
    data = f"data: {content if content == '[DONE]' else json.dumps(content, ensure_ascii=False)}"
    return b"%x\r\n%s\n\n\r\n" % (len(data.encode()) + 2, data.encode())


def delta(text):
    return chunk({"choices": [{"delta": {"content": text}}]})


def reply(text="", sent=0.0, arrivals=(1.0,), cached=0):
    return Reply(text, 1030, cached, len(arrivals), sent, arrivals[-1], arrivals)


def goals(results):
    return {result.name: result for result in results if isinstance(result, Goal)}


def test_a_token_arrives_with_its_last_byte_wherever_the_stream_is_cut():
    first, second = HEAD + delta("") + delta("é"), delta(" b")
    end = chunk({"choices": [], "usage": USAGE}) + chunk("[DONE]") + b"0\r\n\r\n"
    pieces = [(float(at), bytes([byte])) for at, byte in enumerate(first + second + end, 1)]
    found = read_stream(Exchange(0.5, pieces))
    arrivals = [len(first) - 3, len(first + second) - 3]  # three more bytes follow an event's line
    assert found == Reply("é b", 9, 4, 2, 0.5, len(pieces), arrivals)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "broke off"),
        (HEAD + delta("a"), "broke off"),
        (HEAD + delta("a") + b"0\r\n\r\n", r"no \[DONE\]"),
        (HEAD + chunk("[DONE]") + b"0\r\n\r\n", "no usage"),
        (HEAD + chunk({"error": "it failed"}) + b"0\r\n\r\n", "it failed"),
        (b"HTTP/1.1 429 Busy\r\nContent-Length: 4\r\n\r\nfull", "status 429: full"),
    ],
)
def test_a_stream_that_is_not_whole_is_an_error(data, message):
    with pytest.raises(ReplyError, match=message):
        read_stream(Exchange(0, [(1, data)] if data else []))


def test_latencies_are_of_each_stream_alone():
    steady = reply(sent=1, arrivals=[3 + at / 100 for at in range(198)])
    halting = reply(sent=1, arrivals=[5, 5.5, 6.25, 7.25])
    figures = latencies([steady, halting])
    assert list(figures.values()) == pytest.approx([2, 3000, 4000, 200, 10, 500])


def test_the_speed_is_of_all_clients_with_their_prompts_and_of_the_median_round():
    def rounds(*ends):
        return [[reply(arrivals=(1, 2)), reply(sent=1, arrivals=(2, end))] for end in ends]

    turns = {"opdeck": rounds(4, 40, 3), race.PEER: rounds(5, 5, 6)}
    case, *rest = race.results("m", race.WORKLOADS["eight"], turns, "on")
    assert case.seconds == {"opdeck": 1, race.PEER: 1.25}
    assert list(goals(rest).values()) == [Goal("m eight clients, against llama-server", 1.25, 1.3)]

    turns = {"opdeck": [[reply(arrivals=(3, 4))]], race.PEER: [[reply(arrivals=(1.5, 9))]]}
    (goal,) = goals(race.results("m", race.WORKLOADS["prefix"], turns, "off")).values()
    assert (goal.measured, goal.bound, goal.met) == (2, 1.5, False)
    del turns[race.PEER]
    assert not goals(race.results("m", race.WORKLOADS["prefix"], turns, None))


def test_the_checks_refuse_other_work_and_other_texts():
    river, other = reply("A river carries more than water"), reply("A river carries more sand")
    checks.check_counts("it", river, 1030, 1)
    checks.check_cache("it", reply(cached=960), 1000)
    checks.check_cache("it", reply(cached=4), 0)
    checks.check_similar([river, river], [other, reply("No")])
    for check, arguments, message in [
        (checks.check_counts, ("it", river, 1030, 2), "wrote 1"),
        (checks.check_counts, ("it", river, 1031, 1), "read 1030"),
        (checks.check_cache, ("it", reply(cached=512), 1000), "took 512"),
        (checks.check_cache, ("it", reply(cached=64), 0), "took 64"),
        (checks.check_equal, ([river], [other]), "in a batch"),
        (checks.check_similar, ([river] * 3, [other, reply("A river"), reply("No")]), "2 of 3"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            check(*arguments)


def test_each_client_gets_its_own_stream_and_uses_no_proxy(echo, monkeypatch):
    with socket.create_server((HOST, 0)) as unused:
        proxy = f"http://{HOST}:{unused.getsockname()[1]}"
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy)
    replies = echo.stream([{"messages": chat(f"{n} b c"), "max_tokens": 2} for n in range(8)])
    assert [(r.text, len(r.arrivals)) for r in replies] == [(f" {n} b", 2) for n in range(8)]


def test_a_silent_server_is_given_up():
    with socket.create_server((HOST, 0)) as silent, Client(silent.getsockname()[1], 0.2) as client:
        client.send(None)
        with pytest.raises(TimeoutError, match="sent nothing"):
            client.receive(0.3)


def test_a_server_is_offline_and_is_stopped_when_the_benchmark_is(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_MODEL_URL", "unused")
    with pytest.raises(SystemExit), running("echo", ECHO) as server:
        variables = server.health()["variables"]
        signal.raise_signal(signal.SIGTERM)
    assert not psutil.pid_exists(server.pid)
    assert "HF_HUB_OFFLINE" in variables and "LLAMA_ARG_MODEL_URL" not in variables


def test_a_server_that_dies_is_quoted():
    failing = running("it", [sys.executable, "-c", "raise SystemExit('no such model')"])
    with pytest.raises(RuntimeError, match="it ended with status 1: no such model"), failing:
        pass
    with pytest.raises(RuntimeError, match="status 3: out of memory"), running("it", ECHO) as it:
        it._replace(model="dying").stream([{}])


QUESTIONS = [load_generator.Question(chat(f"{n} b c d"), 4, 1 + n % 3, {}) for n in range(16)]
ECHOES = {n: ("".join([f" {n}", " b", " c"][: 1 + n % 3]), 1 + n % 3) for n in range(16)}


def test_the_load_generator_accounts_for_every_request(echo):
    outcome = load_generator.generate_load(echo, QUESTIONS, 8, 60, 90)
    assert (
        len(outcome.answers) + outcome.disconnects.total() == 90
        and outcome.disconnects.total() <= 9
    )
    assert {bool(answer.arrivals) for _, answer in outcome.answers} == {False, True}
    assert all(
        goal.met
        for goal in goals(soak.results("m", outcome, ECHOES, IDLE)).values()
        if "memory" not in goal.name
    )

    outcome = load_generator.generate_load(echo._replace(model="cut"), QUESTIONS, 8, 60, 9)
    assert outcome.errors and not any(answer.arrivals for _, answer in outcome.answers)
    outcome = load_generator.generate_load(echo._replace(model="refusing"), QUESTIONS, 8, 60, 1000)
    assert 100 <= len(outcome.errors) < 108 and "status 429" in outcome.errors[0]


def test_every_tenth_client_disconnects_at_its_moment(monkeypatch):
    """Here no answer ends before its client has seen a piece of it."""
    left = []

    class Scripted(Client):
        def send(self, body):
            self.latest = Exchange(-1e9)
            return self.latest

        def receive(self, timeout):
            self.latest.is_open = not self.latest.pieces
            self.latest.pieces.append((0, HEAD + delta("a")))
            return [self.latest]

        def disconnect(self, exchange):
            left.append(exchange)

    monkeypatch.setattr(load_generator, "Client", Scripted)
    server = SimpleNamespace(port=0, pid=None, model="m")
    outcome = load_generator.generate_load(server, QUESTIONS, 1, 60, 60)
    assert outcome.disconnects == {
        load_generator.WAITING: 2,
        load_generator.IN_PREFILL: 2,
        load_generator.MID_STREAM: 2,
    }
    assert len(left) == 6 and len(outcome.errors) == 54


def test_a_soak_fails_on_a_wrong_answer_or_an_error():
    answers = [(0, reply(" 0")), (3, reply(" 4")), (1, reply(" 1 b"))]  # the last lacks a token
    with pytest.raises(RuntimeError, match=r"2 wrong answers and 0 errors.*3 got \(' 4', 1\)"):
        list(soak.results("m", load_generator.Outcome(answers, []), ECHOES, IDLE))
    with pytest.raises(RuntimeError, match=r"0 wrong answers and 1 errors.*status 500"):
        list(soak.results("m", load_generator.Outcome(answers[:1], ["status 500"]), ECHOES, IDLE))


def test_a_soak_reports_leaks():
    memory = [50, 90, 100, 100, 101, 101, 102, 102, 103, 103]
    outcome = load_generator.Outcome([(0, reply(" 0"))], [], resident_bytes=memory)
    found = goals(soak.results("m", outcome, ECHOES, {**IDLE, "running": 1, "tokens_in_use": 64}))
    assert [goal.measured for goal in found.values()] == [1, 64, 1.03]
    assert not any(goal.met for goal in found.values())


def test_a_random_file_has_whole_tokens_and_prompts_have_their_lengths(tmp_path, monkeypatch):
    monkeypatch.setattr(random_files, "_VOCABULARY", size := 2048)
    path, shape = tmp_path / "random.gguf", random_files.Shape(1, 256, 256, 8, is_tied=True)
    random_files.write_random_llama(path, shape, "Q4_K_M", has_tokenizer=True)
    tokenizer = opdeck.load_tokenizer(path)
    texts = [tokenizer.decode([id]) for id in range(size)]
    assert len(set(texts)) == size and all(text and text.isascii() for text in texts)

    prompts = Prompts(tokenizer)
    assert len(tokenizer.encode(prompts.passage(1000))) == 1000
    first, second = (prompts.chat(40) for _ in range(2))
    assert prompts.encode(first)[:16] != prompts.encode(second)[:16]
    assert Prompts(made_up_tokenizer(size)).encode(first) == prompts.encode(first)
    lengths = [(len(prompts.encode(q.chat)), q) for q in soak.mixed_questions(prompts)]
    assert max(length + q.new_tokens for length, q in lengths) <= soak._CONTEXT
    assert sum(q.unique_tokens for _, q in lengths) > soak._CACHE_TOKENS


def test_the_suite_runs_only_when_it_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(serve, "run", lambda options: [Case("served", {"opdeck": 1})])
    monkeypatch.setattr("opdeck.cli.bench.all_suites", lambda: {"serve": serve})
    monkeypatch.setattr("opdeck.bench.report.draw_chart", lambda *_: None)
    assert main(["bench", f"--out={tmp_path}"]) == 0 and "served" not in capsys.readouterr().out
    assert main(["bench", "serve", f"--out={tmp_path}"]) == 0
    assert "served" in capsys.readouterr().out
