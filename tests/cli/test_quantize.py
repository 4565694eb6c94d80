import re
from unittest import mock

import gguf_files
import pytest
import torch
import transformers
from models import error, first_output
from support import ROOT

from opdeck import inject_model, load_model
from opdeck.cli import main
from opdeck.integrations.transformers.running.task import Task
from opdeck.quantization.formats.gguf import parts

FOREIGN = ROOT / "tests/quantization/formats/foreign"


def test_verbose_shows_each_layers_size_and_error(tiny, tmp_path, capsys):
    (stock := tiny("llama")).save_pretrained(tmp_path)
    weight = stock.model.layers[0].mlp.up_proj.weight.detach()
    words = [str(tmp_path), str(tmp_path / "out"), "--quantize", "int4", "--exclude", "o_proj"]
    assert main(["quantize", *words, "--verbose"]) == 0
    model, said = load_model(tmp_path / "out"), capsys.readouterr()
    expected = inject_model(stock, quantize="int4", exclude="o_proj")
    assert torch.equal(first_output(model), first_output(expected))
    moved = error(rounded := model.model.layers[0].mlp.up_proj.weight, weight)
    row = rf"layers\.0\.mlp\.up_proj +1 × int{rounded.bits} +0\.00 +{moved:.2%}"
    assert re.search(row, said.out)
    assert re.search(r"0\.self_attn\.o_proj +1 × float", said.out)


def test_the_summary_has_a_row_for_each_kind_of_layer(tiny, tmp_path, capsys):
    (stock := tiny("llama")).save_pretrained(tmp_path)
    capsys.readouterr()
    assert main(["quantize", str(tmp_path), str(tmp_path / "out")]) == 0
    model, said = load_model(tmp_path / "out"), capsys.readouterr()
    pairs = zip(model.model.layers, stock.model.layers, strict=True)
    worst = max(error(a.mlp.up_proj.weight, b.mlp.up_proj.weight.detach()) for a, b in pairs)
    assert re.search(rf"layers\.\*\.mlp\.up_proj +2 × int8 +0\.01 +{worst:.2%}", said.out)
    assert "layers.0" not in said.out and said.err == ""


def test_a_gguf_file_is_converted_and_runs_with_its_tokenizer(tmp_path, capsys):
    source = str(FOREIGN / "llama-Q4_0.gguf")
    assert main(["quantize", source, str(tmp_path)]) == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).vocab_size == 288
    outputs = []
    for model in (source, str(tmp_path)):
        assert main(["run", model, "the text", "--max-new-tokens", "4"]) == 0
        outputs.append(re.search("kernels: .*linear.*\n.*\noutput:.*", capsys.readouterr().out)[0])
    assert outputs[0] == outputs[1]


def test_each_command_reads_a_gguf_header_once_and_takes_llama_cpps_ids(tmp_path, monkeypatch):
    keys = gguf_files.vocabularies()["llama-bpe"]
    unset = dict.fromkeys((".vocab_size", "tokenizer.ggml.add_bos_token"))
    rows = {"token_embd.weight": torch.randn(len(keys["tokenizer.ggml.tokens"]), 64)}
    source = gguf_files.rewrite(tmp_path / "a.gguf", "llama-Q4_0", keys | unset, rows)
    expected = gguf_files.recorded_tokens()["llama-bpe"]["ids"]
    header, answer = mock.Mock(wraps=parts.Header), mock.create_autospec(Task.answer)
    answer.side_effect = Task.answer
    monkeypatch.setattr(parts, "Header", header)
    monkeypatch.setattr(Task, "answer", answer)
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 0 and header.call_count == 1
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert saved(gguf_files.TEXTS).input_ids == expected
    assert main(["run", str(source), gguf_files.TEXTS[2], "--max-new-tokens", "1"]) == 0
    assert header.call_count == 2 and answer.call_args.args[2].tolist() == [expected[2]]


def test_a_refused_tokenizer_leaves_no_model(tmp_path, capsys):
    source = gguf_files.rewrite(tmp_path / "a.gguf", "llama-Q4_0", {"tokenizer.ggml.pre": "new"})
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1
    assert "tokenizer.ggml.pre is 'new'" in capsys.readouterr().err
    assert not any(tmp_path.glob("out/*"))


def test_a_gptq_folder_runs(tmp_path, capsys):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_bytes((FOREIGN / "gptq-4-act-order" / name).read_bytes())
    load = transformers.AutoTokenizer.from_pretrained
    load(FOREIGN, gguf_file="llama-Q4_0.gguf").save_pretrained(tmp_path)
    assert main(["run", str(tmp_path), "the text"]) == 0
    assert "a graph" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "message"), [(".", "own folder"), ("config.json", "not a folder")]
)
def test_a_bad_target_changes_nothing(tiny, tmp_path, capsys, target, message):
    tiny("llama").save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["quantize", str(tmp_path), str(tmp_path / target)]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
