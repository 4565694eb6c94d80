"""Writes this folder with other projects' own tools, each in an environment of its own:

    python record.py gptqmodel | autoawq | llmcompressor
    python record.py gguf LLAMA_CPP_SOURCES LLAMA_QUANTIZE

`expected.safetensors` has what the tool's own dequantizer gives. `logits.safetensors` has those of
the float models that llama.cpp converted.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

HERE, WORK = Path(__file__).parent, Path(tempfile.mkdtemp())
IDS = torch.arange(5, 245, 5)[None]
TEXT = Path(textwrap.__file__).read_text()
SAMPLES = [TEXT[at : at + 400] for at in range(0, 16000, 500)]


def float_model(kind="llama", width=64, **settings):
    torch.manual_seed(0)
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], 288, special_tokens=["<|endoftext|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 288, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    common = {**sizes, **heads, **tokens, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(
        kind, **{**common, "initializer_range": width**-0.5, **settings}
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    folder = Path(tempfile.mkdtemp(dir=WORK))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer, folder


def keep(name, folder, expected=None):
    (HERE / name).mkdir(exist_ok=True)
    shutil.copyfile(next(folder.glob("model*.safetensors")), HERE / name / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"].pop("meta", None)  # it has this machine's paths
    (HERE / name / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    if expected:
        tensors = {name: values.contiguous() for name, values in expected.items()}
        save_file(tensors, HERE / name / "expected.safetensors")


def gptqmodel():
    os.cpu_count = lambda: 8  # it cannot size its pools for two
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    for name, settings in {
        "gptq-4": {"bits": 4, "desc_act": False},
        "gptq-4-act-order": {"bits": 4, "desc_act": True, "sym": False},
        "gptq-8": {"bits": 8, "desc_act": False},
        "gptq-2-v2": {"bits": 2, "desc_act": False, "sym": False, "format": "gptq_v2"},
    }.items():
        config = QuantizeConfig(group_size=32, offload_to_disk=False, **settings)
        model = GPTQModel.load(str(float_model()[2]), config, dtype=torch.float16)
        model.quantize(SAMPLES, backend=BACKEND.TORCH)
        model.save(str(WORK / name))
        loaded = GPTQModel.load(str(WORK / name), backend=BACKEND.TORCH, dtype=torch.float16).model
        layers = {n: m for n, m in loaded.named_modules() if hasattr(m, "qweight")}
        keep(name, WORK / name, {n: m.dequantize_weight().T for n, m in layers.items()})


def autoawq():
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    _, tokenizer, folder = float_model(num_key_value_heads=2)
    model = AutoAWQForCausalLM.from_pretrained(str(folder))
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    model.quantize(tokenizer, settings, calib_data=SAMPLES, max_calib_seq_len=512)
    model.save_quantized(str(WORK / "awq"))
    layers = {n: m for n, m in model.model.named_modules() if hasattr(m, "qweight")}
    values = {n: dequantize_gemm(m.qweight, m.qzeros, m.scales, 4, 32).T for n, m in layers.items()}
    keep("awq", WORK / "awq", values)


def llmcompressor():
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    for name, scheme in {"w4a16": "W4A16", "w4a16-asym": "W4A16_ASYM", "w8a8": "W8A8"}.items():
        _, tokenizer, folder = float_model(width=128, head_dim=64, intermediate_size=256)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
        oneshot(model=model, tokenizer=tokenizer, recipe=recipe)
        model.save_pretrained(WORK / name, save_compressed=True)
        keep(name, WORK / name)


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 32.0}
LLAMA3 |= {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 32}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GGUF = {
    "llama-Q8_0": {"rope_parameters": {**LLAMA3, "rope_theta": 5e5}, "tie_word_embeddings": False},
    "llama-Q4_0": {"width": 64},
    "llama-Q4_1": {},
    "llama-Q5_0": {},
    "llama-Q4_K_M": {"width": 256, "num_attention_heads": 4},
    "llama-F16": {"attention_bias": True},
    "mixtral-Q8_0": EXPERTS,
    "qwen2-Q8_0": {"rope_parameters": YARN, "max_position_embeddings": 128},
    "qwen3-Q8_0": {"head_dim": 32},
    "qwen3_moe-Q8_0": {**EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "phi3-Q8_0": {"sliding_window": 8},
    "gemma-Q8_0": {"head_dim": 32},
    "gemma2-Q8_0": {**GEMMA, "num_hidden_layers": 2, "attn_implementation": "eager"},
    "gemma3_text-Q8_0": {**GEMMA, "num_hidden_layers": 6, "num_attention_heads": 1},
}


def gguf(sources, quantize):
    sys.path[:0] = [sources, f"{sources}/gguf-py"]
    import conversion

    logits = {"ids": IDS}
    for name, settings in GGUF.items():
        kind, blocks = name.split("-")
        model, _, folder = float_model(kind, **{"width": 32, **settings})
        logits[name] = model(IDS).logits[0, :, :32].detach().half()
        # The converter knows only published tokenizers.
        converter = conversion.get_model_class(type(model).__name__)
        converter.get_vocab_base_pre = lambda *_: "gpt-2"
        converter.set_vocab = lambda self: self._set_vocab_gpt2()
        whole = folder / "f32.gguf"
        sys.argv = ["", str(folder), f"--outfile={whole}", "--outtype=f32", "--model-name=random"]
        runpy.run_path(f"{sources}/convert_hf_to_gguf.py", run_name="__main__")
        subprocess.run([quantize, whole, HERE / f"{name}.gguf", blocks], check=True)
    save_file(logits, HERE / "logits.safetensors")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
