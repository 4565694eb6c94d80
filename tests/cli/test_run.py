"""The main job, on published models."""

import os
import re
import subprocess
import sys

import pytest
import support
from support import native_only

import opdeck
from opdeck.bench.perplexity import default_texts, perplexity
from opdeck.bench.tasks import Task, weight_bytes
from opdeck.cli import main
from opdeck.cli.run import _printable
from opdeck.op_builder.selection.dispatch import reset_kernels

uses_native_kernels = native_only("norm", "linear")
GPT2, T5, ROBERTA = "distilbert/distilgpt2", "google-t5/t5-small", "FacebookAI/roberta-base"


@pytest.fixture
def run(capsys):
    def fields(*arguments):
        reset_kernels()  # so that only the kernels that this run uses are listed
        assert main(["run", *map(str, arguments), "--max-new-tokens", "8"]) == 0
        return dict(re.findall(r"^(\w+): +(.*)", capsys.readouterr().out, re.MULTILINE))

    return fields


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(
    ("model", "prompt", "expected"),
    [
        (GPT2, "The President of the United", "States"),
        (T5, "translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
        (ROBERTA, "The capital of France is [MASK].", "The capital of France is Paris."),
    ],
    ids=["causal", "seq2seq", "fill-mask"],
)
def test_a_published_model(run, model, prompt, expected, quantize):
    shown = run(model, prompt, *["--quantize", "int8"] * quantize)
    assert shown["output"].startswith(expected) and shown["device"].startswith("cpu")
    assert "norm: cpp" in shown["kernels"] and ("linear: cpp" in shown["kernels"]) == quantize
    assert re.search(r"against .* stock \([\d.]+×\)", shown["speed"])
    share = int(re.search(r"(\d+)%", shown["size"])[1])
    assert share <= 30 if quantize else (share, shown["stock"]) == (100, "the same output")


def test_a_saved_quantized_folder(run, tmp_path):
    opdeck.load_model(GPT2, quantize="int8").save_pretrained(tmp_path)
    Task(GPT2).tokenizer.save_pretrained(tmp_path)
    shown = run(tmp_path, "The President of the United")
    assert shown["output"].startswith("States") and "stock" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/folder", "x"], "neither a folder nor a hub name"),
        ([ROBERTA, "no mask here"], "needs <mask> in its prompt"),
        ([GPT2, " "], "the prompt is empty"),
        ([GPT2, "word " * 1020], "takes at most 1024"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_output_stays_text():
    assert _printable("a\x1b[2Jb\nsize: é") == "a\\x1b[2Jb\n           size: é"


def test_the_path_is_named_with_its_reason(capsys):
    for tokens, path in (("20", "a graph for each step"), ("3", "too few tokens are left")):
        assert main(["run", GPT2, "The President of", "--max-new-tokens", tokens]) == 0
        assert re.search(f"^path: .*{path}", capsys.readouterr().out, re.MULTILINE)


def test_smollm2_keeps_its_perplexity_and_works_in_a_pipeline():
    import transformers

    task = Task("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [
        task.tokenizer(t, return_tensors="pt").input_ids[:, :512] for t in default_texts().values()
    ]
    stock = task.load_stock()
    before = [perplexity(stock, ids) for ids in texts]
    for quantize, worse, share in (("int8", 1.01, 0.30), ("int4", 1.10, 0.193)):
        model = opdeck.load_model(task.source, quantize=quantize)
        assert max(perplexity(model, ids) / p for ids, p in zip(texts, before, strict=True)) < worse
        assert weight_bytes(model) < share * weight_bytes(stock)
        chat = transformers.pipeline("text-generation", model, tokenizer=task.tokenizer)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (answer,) = chat(question, max_new_tokens=10, do_sample=False)
        assert "Paris" in answer["generated_text"][-1]["content"]


@pytest.fixture
def folder(tiny, tmp_path):
    tiny("gpt2", vocab_size=50257, n_embd=8).save_pretrained(tmp_path, max_shard_size="1MB")
    Task(GPT2).tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("model-00002*", lambda data: data[:-100]),
        ("model-00001*", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        ("*.index.json", lambda data: b"{}"),
        ("config.json", lambda data: data.replace(b'"n_embd": 8', b'"n_embd": "8"')),
        ("config.json", lambda data: data.replace(b'"n_embd": 8', b'"n_embd": 16')),
        ("config.json", lambda data: b"[]"),
        ("tokenizer.json", lambda data: b"{}"),
        ("tokenizer.json", lambda data: data[:1000]),
        ("tokenizer_config.json", lambda data: b"\xff\xfe" + data),
    ],
)
def test_a_damaged_file_is_named(capsys, folder, pattern, damage):
    (path,) = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    capsys.readouterr()
    assert main(["run", str(folder), "x"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line


def test_a_prompt_in_another_encoding_is_named(capsys, folder):
    assert main(["run", str(folder), os.fsdecode("café".encode("latin-1"))]) == 1
    assert capsys.readouterr().err.endswith("opdeck: the prompt is not valid utf-8 text\n")


def test_an_ascii_output_gets_every_line(folder):
    command = (sys.executable, "-m", "opdeck", "run", folder, "café", "--max-new-tokens", 2)
    lines = support.run(*command, PYTHONIOENCODING="ascii").stdout.splitlines()
    assert lines[-2].endswith("\\xd7)") and lines[-1].startswith("size:")


@pytest.mark.parametrize("arguments", [["report"], ["--help"]])
def test_a_closed_pipe_ends_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command, env = (
        [sys.executable, "-m", "opdeck", *arguments],
        support.environment(PYTHONUNBUFFERED=None),
    )
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=env)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
