"""Stores quantized models through `torch.distributed.checkpoint`: `record_distributed.py FOLDER`.

Run it with release 47f9230's opdeck on PYTHONPATH.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import opdeck
from opdeck.nn import QuantizedLinear, QuantizedWeight


def model():
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return opdeck.inject_model(hf.LlamaForCausalLM(config), quantize="int4")


def record(folder):
    torch.manual_seed(0)
    stored = model()
    # As that release held GPTQ's weights, and GGUF's Q4_K: a state dict has them whole.
    codes = opdeck.ops.quantize(torch.randn(32, 32), 4, 32, symmetric=False)
    layer = stored.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(QuantizedWeight.from_quantized(codes))
    assert isinstance(layer, QuantizedLinear) and "weight" in layer.state_dict()
    dcp.save(stored.state_dict(), checkpoint_id=folder)
    save_file({n: p + 0 for n, p in stored.named_parameters()}, folder / "values.safetensors")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
