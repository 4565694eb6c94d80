"""What the server does not do, it refuses with OpenAI's error body."""

import json

import openai
import pytest
from serving import CHAT, serving

from opdeck.inject.batching.requests import Limits
from opdeck.serve.text import Prompts

TOOL = {"type": "function", "function": {"name": "wait"}}
JSON = {"type": "json_object"}
BODY = json.dumps({"model": "tiny", "prompt": "A river", "max_tokens": 1})


def saying(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def schema(definition):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": definition}}
    return {"response_format": wanted}


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"store": True}, "store"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"num_beams": 4}, "num_beams"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"stream": True, "stream_options": {"usage": True}}, "stream_options.usage"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"n": 0}, "n"),
        ({"n": True}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 5}, "max_tokens"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages"),
        (saying({"type": "image_url", "image_url": {"url": "data:,"}}), "messages"),
        (saying({"type": "input_audio", "input_audio": {"data": ""}}), "messages"),
        (saying({"type": "file", "file": {"file_id": "a"}}), "messages"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"$ref": "other.json"}), "response_format"),
        ({**schema({"$ref": "other.json"}), "tools": [TOOL]}, "response_format"),
        ({"response_format": JSON, "ignore_eos": True}, "ignore_eos"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chat_names_the_parameter_at_fault(server, given, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(extra_body=given)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"echo": True}, "echo"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "."}, "suffix"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt[1]"),
        ({"prompt": [[1], [259]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_so_does_a_plain_completion(server, given, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.complete(extra_body=given, stream=True)
    assert refusal.value.param == param


def test_values_that_ask_for_nothing_are_taken(server):
    neutral = {"store": False, "modalities": ["text"], "audio": None, "top_k": -1, "user": "me"}
    labels = {"prompt_cache_key": "mine", "safety_identifier": "me"}
    assert server.chat(extra_body=neutral | labels).choices == server.chat().choices
    assert server.complete(echo=False, best_of=1, stop=None).choices == server.complete().choices


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"temperature": NaN}', b'{"model": "\\ud800"}'],
    ids=range(7),
)
def test_a_body_that_is_no_json_object(server, body):
    status, answer, _ = server.ask("POST", "/v1/completions", body)
    assert status == 400 and "JSON" in answer["error"]["message"]


def test_another_model_is_not_loaded(server, llama):
    for ask in (lambda: server.chat(model=str(llama)), lambda: server.client.models.retrieve("b")):
        with pytest.raises(openai.NotFoundError) as refusal:
            ask()
        assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="does not embed"):
        server.client.embeddings.create(model="tiny", input="a")


def test_a_parameter_of_llama_cpps_server_is_refused_with_its_equivalent(server):
    with pytest.raises(openai.BadRequestError, match="repeat_penalty: use repetition_penalty"):
        server.client.completions.create(model="tiny", prompt="a", extra_body={"repeat_penalty": 2})


def test_there_are_no_other_pages(server):
    for path in ("/docs", "/redoc", "/openapi.json"):
        status, answer, _ = server.ask("GET", path)
        routes = "/v1/chat/completions, /v1/completions, /v1/embeddings, /v1/models, /health"
        message = f"GET {path}: Not Found. This server has {routes}"
        assert (status, answer["error"]["message"]) == (404, message)
    assert server.ask("GET", "/v1/completions")[0] == 405


def test_the_context(server):
    assert server.complete("a" * 511, max_tokens=1).usage.total_tokens == 512
    for ask in (
        lambda: server.complete("a" * 511, max_tokens=2),
        lambda: server.chat(max_tokens=None, extra_body={"min_tokens": 500}),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask()
        assert refusal.value.code == "context_length_exceeded"


def test_a_huge_text_is_not_tokenized_whole(server, monkeypatch):
    lengths, tokenize, text = [], Prompts.completion, "river " * 150_000
    monkeypatch.setattr(
        Prompts, "completion", lambda self, text: lengths.append(len(text)) or tokenize(self, text)
    )
    monkeypatch.delattr(Prompts, "chat")
    for ask in (lambda: server.complete(text), lambda: server.chat([{**CHAT[0], "content": text}])):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask()
        assert refusal.value.code == "context_length_exceeded"
    assert max(lengths) < 20 * 512


def test_the_size_of_the_body(server):
    fitting = BODY.ljust(2**20).encode()
    assert server.ask("POST", "/v1/completions", fitting)[0] == 200
    assert server.ask("POST", "/v1/completions", iter([fitting]))[0] == 200
    assert server.ask("POST", "/v1/completions", iter([fitting, b" "]))[0] == 413
    # None of this one is sent.
    status, answer, _ = server.ask("POST", "/v1/completions", content_length=str(2**20 + 1))
    assert (status, answer["error"]["code"]) == (413, "request_too_large")


def test_the_queue_counts_every_choice_of_every_prompt(server):
    with server.held():
        waiting = server.begin(prompt=["a", "b"], n=3)
        server.wait_for(sequences=6)
        for more in ({"n": 3}, {"prompt": ["a", "b", "c"], "stream": True}):
            with pytest.raises(openai.RateLimitError) as refusal:
                server.complete(**more)
            assert refusal.value.response.headers["retry-after"] == "1"
        last = server.begin(n=2)
        server.wait_for(sequences=8)
    for connection in (waiting, last):
        assert json.load(connection.getresponse())["choices"]
        connection.close()
    with pytest.raises(openai.RateLimitError) as refusal:
        server.complete(n=9)
    assert refusal.value.response.headers["x-should-retry"] == "false"


def test_a_web_page_cannot_use_a_server_without_a_key(server):
    def status(**headers):
        return server.ask("POST", "/v1/completions", BODY, **headers)[0]

    for host in ("localhost", f"LOCALHOST:{server.port}", "[::1]:1", "127.0.0.1"):
        assert status(host=host) == 200
    for host in ("page.example", "127.0.0.1.page.example", "localhost.example:80", "", "["):
        assert status(host=host) == 403
    assert server.ask("GET", "/health", host="page.example")[0] == 403
    assert status(content_type="Application/JSON; charset=utf-8") == 200
    for kind in ("text/plain", "text/plain; application/json", "multipart/form-data", ""):
        assert status(content_type=kind) == 415
    question = {"origin": "http://page.example", "access_control_request_method": "POST"}
    code, _, headers = server.ask("OPTIONS", "/v1/completions", **question)
    assert code == 405 and "access-control-allow-origin" not in headers


def test_a_key_is_needed_everywhere_but_for_health(llama):
    with serving(llama, api_key="s3cret", limits=Limits(1, 64, 256)) as server:
        assert server.complete().choices
        with server.client_with("s3cre") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        for header in ("", "Bearer", "Bearer s3cret2", "Basic s3cret", "s3cret", "Bearer é"):
            assert server.ask("POST", "/v1/completions", BODY, authorization=header)[0] == 401
        assert server.ask("GET", "/v1/models", authorization="bearer s3cret", host="a")[0] == 200
        assert server.health()["status"] == "ok"
