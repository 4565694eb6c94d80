import json
import sys
from types import SimpleNamespace

import pytest
import torch
from support import run

from opdeck import inject_model
from opdeck.bench import rowwise
from opdeck.bench.results import Case, Goal
from opdeck.cli import main
from opdeck.op_builder import all_ops

OPDECK = (sys.executable, "-m", "opdeck")


def test_report_verify_json(capsys):
    assert main(["report", "--verify", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["accelerator"] == "cpu" and set(report["ops"]) == set(all_ops())
    assert all(op["ok"] is True and op["kernel"] == "cpp" for op in report["ops"].values())
    assert report["backends"]["cuda"]["available"] is False and report["backends"]["cuda"]["reason"]


def test_report_explains_a_missing_compiler(tmp_path):
    settings = {"OPDECK_CACHE_DIR": tmp_path, "CXX": "absent++"}
    rows = [line.split() for line in run(*OPDECK, "report", **settings).stdout.splitlines()]
    assert ["cpu", "chosen"] in [row[:2] for row in rows]
    (norm,) = (row for row in rows if row[:1] == ["norm"])
    assert norm[1] == "reference" and "CXX='absent++'" in norm

    done = run(*OPDECK, "report", "--verify", check=False, OPDECK_KERNELS="native", **settings)
    assert done.returncode == 1 and "FAILED" in done.stdout
    assert run(*OPDECK, "build", "norm", check=False, **settings).returncode == 1


def test_a_wrong_accelerator_gets_one_line():
    done = run(*OPDECK, "report", check=False, DS_ACCELERATOR="gpu")
    assert done.returncode == 1 and "The choices are" in done.stderr
    assert "Traceback" not in done.stderr


def test_build(capsys):
    assert main(["build", "norm"]) == 0 and "norm: cpp" in capsys.readouterr().out
    assert main(["build", "nrom"]) == 1 and "Did you mean 'norm'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "suite",
    [["norm"], ["quantizer"], ["model", "--model", "distilbert/distilgpt2"]],
    ids=lambda s: s[0],
)
def test_a_quick_benchmark_writes_json_and_a_chart(suite, tmp_path, capsys, monkeypatch):
    # The compiled peer is slow to build, and is not what this tests.
    monkeypatch.setattr(rowwise, "compiled", lambda function: function)
    assert main(["bench", "--quick", *suite, "--seconds", "0.01", "--out", str(tmp_path)]) == 0
    assert "cpp" in capsys.readouterr().out
    first = json.loads((tmp_path / f"{suite[0]}.json").read_text())["suites"][suite[0]]["cases"][0]
    assert first["limit"] in first["seconds"] and len(first["seconds"]) >= 4
    assert (tmp_path / f"{suite[0]}.png").read_bytes().startswith(b"\x89PNG")


def test_the_llama_benchmark_checks_values_and_then_times_three_kinds_of_work(
    tmp_path, capsys, monkeypatch
):
    command = ["bench", "llama", "--quick", "--only=int4", "--seconds=0.01", f"--out={tmp_path}"]
    assert main(command) == 0
    cases = json.loads((tmp_path / "llama.json").read_text())["suites"]["llama"]["cases"]
    assert [set(case["seconds"]) for case in cases] == [{"opdeck int4", "stock bf16"}] * 3

    def spoiled(model, quantize):
        model.model.norm.register_forward_hook(lambda module, args, y: y * 1.1)
        return inject_model(model, quantize=quantize)

    monkeypatch.setattr("opdeck.bench.suites.llama.inject_model", spoiled)
    assert main(command) == 1 and "the prompt's logits are off" in capsys.readouterr().err


def test_a_missed_target_is_shown_and_fails_a_strict_run(tmp_path, capsys, monkeypatch):
    case = Case("a case", {"opdeck": 2.0, "slow": 9.0, "fast": 3.0, "copy": 1.0}, limit="copy")
    suite = SimpleNamespace(run=lambda options: [case, Goal("speed-up", case.speedup, 2.0)])
    monkeypatch.setattr("opdeck.cli.bench.all_suites", lambda: {"made-up": suite})
    assert main(["bench", "--out", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "1.50×" in out and "MISSED" in out
    assert main(["bench", "--strict", "--out", str(tmp_path)]) == 1


def test_a_wrong_value_is_not_timed():
    with pytest.raises(RuntimeError, match="values are off"):
        rowwise.against_torch("case", lambda x: x * 1.001, torch.clone, [torch.ones(9)], 1, "norm")
