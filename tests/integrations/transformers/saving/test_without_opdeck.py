"""Saved folders, in a process that has only transformers and compressed-tensors."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from compact_forms import MXFP4, PORTABLE, with_compact_weights
from models import first_output
from support import ROOT, run_python

from opdeck import dequantize_model, inject_model, load_model

OPEN_ALL = """
import pathlib, sys, torch, transformers
sys.modules["opdeck"] = None
sys.path.append({tests!r})
from models import first_output

results = {{}}
for folder in pathlib.Path({root!r}).iterdir():
    config = transformers.AutoConfig.from_pretrained(folder)
    name = "AutoModel" if "bare" in folder.name else config.architectures[0]
    try:
        results[folder.name] = first_output(getattr(transformers, name).from_pretrained(folder))
    except Exception as error:
        results[folder.name] = str(error)
torch.save(results, {root!r} + "/results.pt")
"""


@pytest.mark.filterwarnings("ignore")
def test_it_opens_to_the_same_values_or_raises(tiny, tmp_path):
    def quantized(family, mode, exclude=(), **changes):
        return inject_model(tiny(family, **changes), quantize=mode, exclude=exclude)

    def foreign(name):
        return load_model(ROOT / "tests/quantization/formats/foreign" / name)

    def falcon(mode):
        sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1}
        config = transformers.FalconConfig(num_attention_heads=4, **sizes)
        return inject_model(transformers.FalconForCausalLM(config).eval(), quantize=mode)

    families = ("llama", "qwen2", "gemma", "gpt_neox", "roberta", "vit")
    held = {f"{f} {mode}": quantized(f, mode) for f in families for mode in ("int8", "int4")}
    held |= {f"{family} int8": quantized(family, "int8") for family in ("mixtral", "qwen2_moe")}
    held |= {
        name: foreign(name) for name in ("gptq-4", "awq", "llama-Q4_0.gguf", "llama-Q8_0.gguf")
    }
    held |= {
        "falcon": falcon("int8"),
        "compact": with_compact_weights(tiny("llama", intermediate_size=320), PORTABLE),
        "compact, untied": with_compact_weights(tiny("qwen2"), PORTABLE[2:]),
        "compact experts": with_compact_weights(tiny("mixtral"), PORTABLE[9:10]),
        "bare": quantized("llama", "int4"),
        "excluded": quantized("llama", "int8", ["layers.0.mlp", "lm_head"]),
        "ragged": quantized("llama", "int4", hidden_size=72, intermediate_size=101),
        "mixed": quantized("llama", "int4", hidden_size=256, vocab_size=3000, num_hidden_layers=4),
    }
    refused = {
        "transposed layers": quantized("gpt2", "int8"),
        "some experts in float": quantized("mixtral", "int8", "layers.0.mlp"),
        "converted tensors": quantized("gpt_oss", "int8"),
        "Llama4TextExperts": quantized("llama4", "int8", "experts"),
        "free offsets": load_model(ROOT / "tests/stored/bcdf629/llama"),
        "tables of levels": with_compact_weights(tiny("llama"), [MXFP4]),
        "act-order groups": foreign("gptq-4-act-order"),
    }
    beyond_transformers = {"t5": quantized("t5", "int8"), "zeros": quantized("mixtral", "int4")}
    beyond_transformers["falcon int4"] = falcon("int4")
    for name, model in (held | refused | beyond_transformers).items():
        model.save_pretrained(tmp_path / name)

    run_python(OPEN_ALL.format(tests=str(Path(ROOT, "tests")), root=str(tmp_path)))
    results = torch.load(tmp_path / "results.pt")
    for name, model in (held | beyond_transformers).items():
        if name in held or not isinstance(results[name], str):
            assert isinstance(results[name], torch.Tensor), (name, results[name])
            plain = dequantize_model(copy.deepcopy(model.base_model if name == "bare" else model))
            torch.testing.assert_close(
                results[name], first_output(plain), msg=f"{name}: {results[name]}"
            )
    for name in refused:
        assert "import opdeck to load" in results[name] and (
            name in results[name] or "conv" in name
        )
