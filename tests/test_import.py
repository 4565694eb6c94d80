"""`import opdeck` is small, patches nothing, and does not depend on other libraries' insides."""

import pytest
from support import ROOT, run_python

LIBRARIES = """
import accelerate.accelerator, peft, transformers.modeling_utils, transformers.trainer
"""
OPDECK = """
import opdeck
opdeck.get_accelerator()
"""
CHECK = """
import ast
import sys
from pathlib import Path
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

sys.path.append(sys.argv[1])
from patched import patched_attributes

assert patched_attributes() == [], patched_attributes()
assert "opdeck" in AUTO_QUANTIZER_MAPPING
ours = [module for name, module in sys.modules.items() if name.partition(".")[0] == "opdeck"]
nodes = [node for each in ours for node in ast.walk(ast.parse(Path(each.__file__).read_bytes()))]
docstrings = sum(isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant) for n in nodes)
statements = sum(isinstance(node, ast.stmt) for node in nodes) - docstrings
assert statements < 2790, statements
assert "opdeck.op_builder.selection" not in sys.modules

import torch

opdeck.nn.QuantizedWeight.from_float(torch.ones(4, 32))
assert patched_attributes(), "the search finds not even the patches that a weight needs"
"""


@pytest.mark.parametrize(
    "imports", [LIBRARIES + OPDECK, OPDECK + LIBRARIES], ids=["opdeck last", "opdeck first"]
)
def test_it_only_registers_with_the_libraries(imports):
    run_python(imports + CHECK, ROOT / "tests", DS_ACCELERATOR="cpu")


@pytest.mark.parametrize("opdeck_is_first", [True, False])
def test_it_survives_libraries_that_have_lost_every_name(opdeck_is_first, tmp_path):
    modules = [
        "accelerate.accelerator",
        "deepspeed.accelerator.real_accelerator",
        "peft.tuners",
        "transformers.modeling_utils",
        "transformers.quantizers.auto",
        "transformers.trainer",
    ]
    for module in modules:
        folder = tmp_path
        for part in module.split("."):
            (folder := folder / part).mkdir(exist_ok=True)
            (folder / "__init__.py").write_text('__version__ = "99.0"')
    libraries = f"import {', '.join(modules)}\n"
    use = """
import torch

model = opdeck.inject_model(torch.nn.Sequential(torch.nn.Linear(32, 4)), quantize="int8")
assert model(torch.ones(32)).shape == (4,)
assert transformers.__version__ == "99.0"
"""
    run_python((OPDECK + libraries if opdeck_is_first else libraries + OPDECK) + use, cwd=tmp_path)
