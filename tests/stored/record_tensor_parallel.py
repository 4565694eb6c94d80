"""Pickles each kind of tensor-parallel model that a release has: `record_tensor_parallel.py DIR`.

Run it with that release's opdeck on PYTHONPATH. The whole models' weights go beside them.
"""

import copy
import inspect
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers as hf

import opdeck
from opdeck.testing import run_on_ranks

SIZES = {"vocab_size": 21, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3}
DECODER = {**SIZES, "intermediate_size": 16, "head_dim": 4, "num_key_value_heads": 1}


def whole_model(name):
    if name == "gpt2":  # a fused projection, and heads that two ranks do not divide
        config = hf.GPT2Config(**SIZES, n_positions=8, bos_token_id=0, eos_token_id=0)
        return hf.GPT2LMHeadModel(config).eval()
    if name == "t5":  # a table by head
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 3}
        config = hf.T5Config(vocab_size=21, **sizes, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config).eval()
    if name == "mixtral":
        config = hf.MixtralConfig(**DECODER, num_local_experts=2)
        return hf.MixtralForCausalLM(config).eval()
    # A shared key head, norms of heads, a padding token on the second rank and a tied head.
    config = hf.Qwen3Config(**DECODER, pad_token_id=15, tie_word_embeddings=True)
    if name == "qwen3":
        return hf.Qwen3ForCausalLM(config).eval()
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(hf.Qwen3ForCausalLM(config), lora).train()


def record(folder):
    options = {"qwen3": {}, "gpt2": {}, "t5": {}}
    if "loss_parallel" in inspect.signature(opdeck.inject_model).parameters:
        options |= {"mixtral": {}, "lora": {"sequence_parallel": True, "loss_parallel": True}}
    torch.manual_seed(0)
    wholes = {name: whole_model(name) for name in options}
    stored = {}
    for name, whole in wholes.items():
        model = opdeck.inject_model(copy.deepcopy(whole), tp_size=2, **options[name])
        if "lora" in options:
            opdeck.inject_model(model)  # a later release then makes its scopes anew
        stored[name] = model, torch.optim.SGD(model.parameters(), lr=0.1)
    if "lora" in options:
        transposed = copy.deepcopy(wholes["gpt2"])
        stored["gpt2 in int8"] = opdeck.inject_model(transposed, tp_size=2, quantize="int8")
    torch.save(stored, folder / f"tensor-parallel-{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        weights = {name: whole.state_dict() for name, whole in wholes.items()}
        torch.save(weights, folder / "tensor-parallel.state")


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    run_on_ranks(record, 2, folder)
