"""The main job, on published models."""

import os
import re
import subprocess
import sys

import peft
import pytest
import support
import torch
import transformers
from gguf_files import FOREIGN
from PIL import ExifTags, Image, ImageOps
from support import native_only

import opdeck
from opdeck.bench.perplexity import default_texts, perplexity
from opdeck.cli import main
from opdeck.cli.run import _printable
from opdeck.integrations.transformers.running.images import open_image
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.integrations.transformers.running.task import Task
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
    kernels = shown["kernels"]
    assert "norm: cpp" in kernels and (", linear: cpp" in kernels) == quantize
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
        ([GPT2, "x", "--image", "a.png"], "takes no image"),
        ([GPT2, "x", "--adapter", "."], "not a folder with an adapter_config.json"),
        ([ROBERTA, "<mask>", "--top-k", "5"], "does not sample"),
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


def test_sampling_follows_its_seed(run, folder):
    def text(*options):
        shown = run(folder, "A river", *options)
        assert shown["stock"] == "the same output"
        return shown["output"]

    greedy, sampled = text(), text("--temperature", 0.8)
    assert text("--temperature", 0) == text("--top-k", 1) == text("--min-p", 1) == greedy
    assert text("--temperature", 0.8, "--seed", 0) == sampled != greedy
    assert text("--temperature", 0.8, "--seed", 1) != sampled


def test_the_cache_may_be_narrow(run, folder):
    full, narrow = (run(folder, "A river", *flag) for flag in ((), ("--kv-cache-dtype", "int8")))
    assert narrow["cache"] == "int8" and "attention: cpp" in narrow["kernels"]
    assert float(narrow["agreement"].split()[-1]) > 10 * float(full["agreement"].split()[-1])


def save_adapter(folder, path, **changes):
    """A trained one, for the model in `folder` or one that differs from it."""
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    lora = peft.LoraConfig(init_lora_weights=False, lora_alpha=512, fan_in_fan_out=True)
    peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora).save_pretrained(path)
    return path


def test_an_adapter_goes_on_both_models(run, folder):
    adapter = save_adapter(folder, folder / "adapter")
    shown = run(folder, "A river", "--adapter", adapter)
    assert shown["stock"] == "the same output" and shown["adapter"] == str(adapter)
    assert shown["output"] != run(folder, "A river")["output"]


def test_an_adapter_brings_its_tokens_template_and_embeddings(run, capsys, folder):
    tokenizer, adapter = Task(GPT2).tokenizer, folder / "adapter"
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "{{ messages[0].content }}<turn>"
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.lm_head.weight.data[-1] *= 1000  # so that the new token follows itself
    tuned = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    tuned.save_pretrained(adapter, save_embedding_layers=True)
    tokenizer.save_pretrained(adapter)
    shown = run(folder, "A river", "--adapter", adapter, "--quantize", "int8")
    assert shown["output"] == "<turn>" * 8 and shown["stock"] == "the same output"

    opdeck.load_model(folder, quantize="int8").save_pretrained(folder / "int8")
    tokenizer.save_pretrained(folder / "int8")
    assert main(["run", str(folder / "int8"), "x", "--adapter", str(adapter)]) == 1
    assert "needs the float model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"n_layer": 1}, "it lacks"), ({"n_layer": 3}, "it has"), ({"n_embd": 16}, "size mismatch")],
)
def test_another_models_adapter_is_refused(capsys, folder, changes, message):
    adapter = save_adapter(folder, folder / "adapter", **changes)
    assert main(["run", str(folder), "x", "--adapter", str(adapter)]) == 1
    assert re.search(f"{re.escape(str(adapter))}.*{message}", capsys.readouterr().err)


@pytest.fixture
def vision_folder(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=50258, initializer_range=0.2, **sizes),
        image_token_index=50257,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer = Task(GPT2).tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size=16, crop_size=16),
        tokenizer,
        patch_size=8,
        chat_template="{% for p in messages[0].content %}{{ p.text or '<image>' }}{% endfor %}",
    ).save_pretrained(tmp_path)
    return tmp_path


def test_an_image_is_seen_as_a_viewer_shows_it(run, vision_folder):
    def text(image, **saving):
        image.save(path := vision_folder / "phötö 1.png", **saving)
        shown = run(vision_folder, "What is it?", "--image", path)
        assert shown["stock"] == "the same output"
        return shown["output"]

    upright = Image.linear_gradient("L")
    turned, turn_back = upright.rotate(90), Image.Exif()
    turn_back[ExifTags.Base.Orientation] = 6
    assert text(upright.convert("RGB")) == text(turned, exif=turn_back) != text(turned)


def test_an_image_may_be_transparent_or_have_16_bits(tmp_path):
    gray = Image.linear_gradient("L")
    deep = gray.convert("I").point(lambda value: value * 257).convert("I;16")
    ink = Image.merge("LA", [Image.new("L", gray.size), ImageOps.invert(gray)])
    for image in (deep, ink):
        image.save(path := tmp_path / "image.png")
        assert open_image(path).tobytes() == gray.convert("RGB").tobytes()


@pytest.mark.parametrize(
    "template",
    ["{{ messages[0].content }}", "{% for p in messages[0].content %}{{ p.text }}{% endfor %}"],
)
def test_a_vision_models_template_may_take_a_text_or_parts(vision_folder, template):
    task = Task(str(vision_folder))
    task.tokenizer.chat_template = template
    assert task.tokenizer.decode(task.encode("A river", 1, chat=True)[0]) == "A river"


def test_a_bad_image_is_named(capsys, vision_folder):
    for path in (vision_folder / "config.json", vision_folder / "missing.png"):
        assert main(["run", str(vision_folder), "x", "--image", str(path)]) == 1
        assert f"cannot read the image {path}" in capsys.readouterr().err


def test_a_prompt_in_another_encoding_is_named(capsys, folder):
    assert main(["run", str(folder), os.fsdecode("café".encode("latin-1"))]) == 1
    assert capsys.readouterr().err.endswith("opdeck: the prompt is not valid utf-8 text\n")


def test_an_ascii_output_gets_every_line(folder):
    command = (sys.executable, "-m", "opdeck", "run", folder, "café", "--max-new-tokens", 2)
    lines = support.run(*command, PYTHONIOENCODING="ascii").stdout.splitlines()
    assert "\\xd7)" in lines[-2] and lines[-1].startswith("size:")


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


def test_it_shows_the_stored_types_that_quantize_leaves_as_they_are(run):
    shown = run(FOREIGN / "llama-Q8_0.gguf", "a", "--quantize", "int4", "--raw")
    assert shown["model"].endswith("(causal, int8)")
    assert re.search(r"for \d new tokens and the prefill of \d$", shown["speed"])
