"""A new format is one module."""

import importlib
import json
import sys
import textwrap

import pytest
import torch
from models import first_output
from safetensors.torch import load_file, save_file

from opdeck import load_model
from opdeck.integrations.transformers.sources.source import file_formats
from opdeck.quantization.formats.format import formats

LAYOUT = """
    from opdeck.ops.linear.packings.layout import Codes, Layout
    from opdeck.quantization.weight import from_codes

    from .codes import require_matrices
    from .settings import refuse_unknown

    METHOD = "rows"
    PARTS = ("codes", "steps")

    def check(settings):
        refuse_unknown(settings, {"quant_method"}, "rows'")

    def read(parts, settings):
        require_matrices(parts, *PARTS)
        codes, steps = parts["codes"], parts["steps"]
        layout = Layout(*codes.shape, 8, codes.shape[1])
        return from_codes(Codes(codes, steps, None), layout, steps.dtype)
"""
FILE = """
    from pathlib import Path

    import torch
    from transformers import AutoConfig

    from .model_file import ModelFile

    class Bundle(ModelFile):
        @classmethod
        def find_named(cls, source):
            return Path(source) if source.endswith(".bundle") else None

        def read_config(self):
            return AutoConfig.for_model(**torch.load(self.path)["config"])

        def read_tensors(self, model):
            return torch.load(self.path)["tensors"]

        def read_notes(self, config):
            return None
"""


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    added = []

    def add(package, text):
        (folder := tmp_path / "source").mkdir()
        (folder / "added.py").write_text(textwrap.dedent(text))
        path = importlib.import_module(package).__path__
        monkeypatch.setattr(f"{package}.__path__", [*path, str(folder)])
        added.append(f"{package}.added")
        formats.cache_clear()
        file_formats.cache_clear()

    yield add
    for name in added:
        sys.modules.pop(name, None)
    formats.cache_clear()
    file_formats.cache_clear()


def test_a_layout_of_codes(tiny, tmp_path, add_module):
    add_module("opdeck.quantization.formats", LAYOUT)
    tiny("llama").save_pretrained(tmp_path)
    tensors, layer = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj"
    codes = torch.randint(-127, 128, tensors.pop(f"{layer}.weight").shape, dtype=torch.int8)
    steps = torch.rand(len(codes), 1)
    parts = {f"{layer}.codes": codes, f"{layer}.steps": steps}
    save_file({k: v.clone() for k, v in (tensors | parts).items()}, tmp_path / "model.safetensors")
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "rows"}}))
    weight = load_model(tmp_path).get_submodule(layer).weight
    assert weight.bits == 8 and torch.equal(weight.dequantize(), codes * steps)


def test_a_file_of_its_own(tiny, tmp_path, add_module):
    model, path = tiny("llama"), tmp_path / "model.bundle"
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    torch.save({"config": config, "tensors": model.state_dict()}, path)
    with pytest.raises(ValueError, match=r"model\.bundle is in no format that opdeck reads"):
        load_model(path)
    add_module("opdeck.integrations.transformers.sources", FILE)
    torch.testing.assert_close(first_output(load_model(path)), first_output(model))
