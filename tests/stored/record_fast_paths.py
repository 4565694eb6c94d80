"""Wrote fast-paths-v1.pt: a float model with each role that `FastPath` pickles."""

from pathlib import Path

import torch
import transformers as hf

from opdeck.inject import FastPath
from opdeck.inject.fast_paths import add_fast_paths

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32}
model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
add_fast_paths(model.eval().bfloat16())
for block in (layer := model.model.layers[0], layer.self_attn, layer.mlp):
    block.forward = FastPath.rebuild(1, "forward", block)
torch.save(model, Path(__file__).with_name("fast-paths-v1.pt"))
