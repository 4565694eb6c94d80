import json
import pkgutil
import re
import sys

import pytest
import torch
from support import run, run_python

import opdeck
from opdeck.op_builder import Operator, UnknownOpError, all_ops, create_op_builder, get_op_builder


def test_every_op_folder_is_listed():
    folders = [module.name for module in pkgutil.iter_modules(opdeck.ops.__path__) if module.ispkg]
    assert list(all_ops()) == [name for name in folders if not name.startswith("_")]
    assert {"norm", "quantizer", "linear"} <= set(folders)


def test_a_builder_by_either_name():
    assert get_op_builder("QuantizerBuilder") is get_op_builder("quantizer")
    op = opdeck.get_accelerator().create_op_builder("QuantizerBuilder").load()
    assert op.kernel.name == "cpp"
    assert op.dequantize(op.quantize(torch.tensor([0.0, 127]))).tolist() == [0, 127]


@pytest.mark.parametrize(
    ("name", "nearest"), [("QuantiserBuilder", "'QuantizerBuilder'"), ("nrom", "'norm'")]
)
def test_an_unknown_name_gets_the_nearest(name, nearest):
    for find in (get_op_builder, create_op_builder, opdeck.get_accelerator().create_op_builder):
        with pytest.raises(UnknownOpError, match=f"Did you mean {nearest}"):
            find(name)


def test_an_operator_that_no_builder_lists_says_so():
    stray = Operator("stray(Tensor x) -> Tensor", outputs=lambda x: x, reference=torch.clone)
    with pytest.raises(RuntimeError, match="'stray' cannot be called until an OpBuilder lists it"):
        stray(torch.ones(1))


def test_a_broken_outside_op_is_reported_and_stops_nothing(tmp_path):
    (tmp_path / "quits.py").write_text("raise SystemExit('no licence')")
    info = tmp_path / "quits-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: quits\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[opdeck.ops]\nquits = quits:Builder\n")
    done = run(sys.executable, "-m", "opdeck", "report", "--json", PYTHONPATH=tmp_path)
    ops = json.loads(done.stdout)["ops"]
    assert ops["norm"]["ok"] and not ops["quits"]["ok"] and "no licence" in ops["quits"]["reason"]


def test_asking_for_the_accelerator_loads_no_toolchain_and_no_harness():
    loaded = run_python("import sys, opdeck; opdeck.get_accelerator(); print(*sys.modules)").stdout
    assert "opdeck.accelerator.selection" in loaded
    assert not re.findall(r"opdeck\.(?:ops|op_builder\.(?:build|gpu|selection\.harness))\b", loaded)
