"""`opdeck serve` on two ranks, with the real client."""

import contextlib
import json
import signal
import socket
import subprocess
import sys

import openai
import pytest
import torch
from manual import blocks_tested_by
from parallel.comparing import TIED_LLAMA
from parallel.tiny_models import build
from support import environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals")

PROMPT = [9, 40, 17, 88, 23]
ENDLESS = {"extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder, and the text that its model gives for the prompt."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    torch.manual_seed(0)
    model = build(TIED_LLAMA, vocab_size=len(tokens), max_position_embeddings=8192)
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    new = model.generate(torch.tensor([PROMPT]), max_new_tokens=12)[0, len(PROMPT) :]
    return folder, tokenizer.decode(new)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@contextlib.contextmanager
def started(folder, *launcher, **variables):
    serve = ("-m", "opdeck", "serve", folder, "--port", "0", "--served-name", "m")
    process = subprocess.Popen(
        [sys.executable, *launcher, *serve, "--max-batch", "2"],
        env=environment(
            GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, OPDECK_API_KEY=None, **variables
        ),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()  # a launcher that is killed leaves its ranks behind
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()


def completions_of(process):
    """The client's, once the server is ready, and all that it has printed."""
    shown = ""
    for line in process.stdout:
        shown += line
        if line.startswith("ready:"):
            client = openai.OpenAI(base_url=line.split()[1], api_key="-", max_retries=0, timeout=60)
            return client.completions, shown
    raise AssertionError(process.stderr.read())


def test_it_serves_under_torchrun_and_finishes_what_it_has_begun(saved):
    """It is launched as the manual shows, but on a tiny model."""
    folder, expected = saved
    (words,) = [block.text.split() for block in blocks_tested_by(__file__)]
    torchrun = ("-m", "torch.distributed.run", *words[1 : words.index("-m")])
    with started(folder, *torchrun) as launcher:
        completions, shown = completions_of(launcher)
        assert "2 ranks" in shown and "a graph for each step" in shown

        def ask(**options):
            return completions.create(model="m", prompt=PROMPT, **options)

        with ask(max_tokens=8000, **ENDLESS) as left:  # it runs beside these, and is cancelled
            next(left)
            assert ask(max_tokens=12, temperature=0).choices[0].text == expected
            schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
            wanted = {"response_format": {"type": "json_schema", "json_schema": schema}}
            assert json.loads(ask(max_tokens=99, extra_body=wanted).choices[0].text) in (
                "yes",
                "no",
            )

        begun = ask(max_tokens=400, stream_options={"include_usage": True}, **ENDLESS)
        next(begun)
        launcher.send_signal(signal.SIGTERM)
        assert list(begun)[-1].usage.completion_tokens == 400
        rest, errors = launcher.communicate(timeout=25)
    assert rest == "" and errors.count("Finishing open requests") == 1 and "opdeck: " not in errors


def test_a_killed_rank_fails_the_requests_and_ends_the_server(saved, port):
    """With no launcher to stop the survivor, and a time-out of half an hour."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2}
    with started(saved[0], RANK=0, **place) as first, started(saved[0], RANK=1, **place) as other:
        completions, _ = completions_of(first)
        stream = completions.create(model="m", prompt=PROMPT, max_tokens=8000, **ENDLESS)
        next(stream)
        other.kill()
        with pytest.raises(openai.APIError, match="the model has failed"):
            list(stream)
        _, errors = first.communicate(timeout=60)
    assert first.returncode == 1 and "rank 1 has exited" in errors
