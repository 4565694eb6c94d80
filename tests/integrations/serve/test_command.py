"""`opdeck serve` as a process: the manual's examples on real models, and signals."""

import contextlib
import re
import shlex
import signal
import subprocess
import sys

import openai
import pytest
import torch
from manual import blocks_tested_by
from serving import save_tiny
from support import environment, run_python

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@contextlib.contextmanager
def command(*arguments):
    """The process, on a free port, and the lines that it prints until it is ready."""
    words = [sys.executable, "-m", "opdeck", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, env=environment(OPDECK_API_KEY=None), **pipes) as process:
        try:
            lines = {}
            for line in process.stdout:
                name, _, value = line.partition(":")
                lines[name] = value.strip()
                if name == "ready":
                    break
            assert "ready" in lines, lines
            yield process, lines
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_the_manuals_examples(capsys):
    from sentence_transformers import SentenceTransformer

    blocks = blocks_tested_by(__file__)
    code = "\n".join(block.text for block in blocks if block.language == "python")
    commands = "".join(block.text for block in blocks if block.language != "python")
    with contextlib.ExitStack() as stack:
        paths = []
        for line in commands.splitlines():
            program, *arguments, flag, port = shlex.split(line)
            assert (program, flag) == ("opdeck", "--port")
            _, lines = stack.enter_context(command(*arguments))
            code = code.replace(f"http://127.0.0.1:{port}/v1", lines["ready"])
            paths.append(lines["path"])
        assert not re.search(r":800\d/", code)
        exec(code, names := {"__name__": "example"})
        printed = capsys.readouterr().out
        assert paths[0] == "continuous batching, with a graph for each step"
        assert printed.startswith("The capital of France is Paris")
        assert re.search(r"Paris\nFunction\(arguments='{\"city\": \"Oslo\"}'", printed), printed
        assert printed.endswith("384 dimensions\n")

        texts = ["A river runs to the sea. " * 30, "Snow", "Ünïcode, and 中文.", ""]
        answer = names["client"].embeddings.create(model="mini", input=texts)
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([item.embedding for item in answer.data]), expected)


def test_other_commands_import_none_of_it():
    run_python("""
        import sys
        import opdeck.cli
        assert not {"fastapi", "uvicorn", "llguidance", "opdeck.serve.text"} & set(sys.modules)
    """)


@pytest.mark.filterwarnings("ignore:deprecated")  # plain completions, by OpenAI
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize("is_repeated", [False, True], ids=["one SIGTERM", "SIGINT, then SIGTERM"])
def test_signals(is_repeated, tmp_path):
    save_tiny(tmp_path, max_position_embeddings=4096)
    with command("serve", tmp_path, "--max-batch", 1, "--served-name", "a") as (process, lines):
        client = openai.OpenAI(base_url=lines["ready"], api_key="none", max_retries=0)
        stream = client.completions.create(
            model="a",
            prompt="A river",
            extra_body={"ignore_eos": True},
            **({"n": 128, "max_tokens": 4000} if is_repeated else {"max_tokens": 1000}),
            stream=True,
            stream_options={"include_usage": True},
        )
        process.send_signal(signal.SIGINT if is_repeated else signal.SIGTERM)
        assert process.stdout.readline().startswith("Finishing open requests")
        if is_repeated:
            process.send_signal(signal.SIGTERM)
        else:
            assert list(stream)[-1].usage.completion_tokens == 1000
        assert process.wait(60) == (128 + signal.SIGTERM if is_repeated else 0)
        assert process.stdout.read() == ""
        client.close()
