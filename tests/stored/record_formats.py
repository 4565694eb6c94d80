"""Wrote formats-0.2.0.pt: the versioned pickles that no other fixture of that release holds."""

import sys

import torch
import transformers as hf
from torch import nn

import opdeck

torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads, num_local_experts=2))
opdeck.inject_model(model.eval(), quantize="int4")
optimizer = opdeck.optim.FusedAdamW([parameter := nn.Parameter(torch.ones(3))], lr=0.1)
parameter.grad = torch.ones(3)
optimizer.step()
with torch.no_grad():
    logits = model(torch.tensor([[3, 9]])).logits
config = opdeck.QuantizationConfig("int4", exclude=["lm_head"])
torch.save((model, logits, optimizer, config), sys.argv[1])
