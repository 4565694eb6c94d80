"""Stores something in every format, with its results: `record.py FOLDER`.

Run it with a release's opdeck on PYTHONPATH, into a folder named for that release's commit.
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import opdeck
from opdeck.parallel import Policy
from opdeck.testing import run_on_ranks

SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[3, 9, 27, 1, 5]])
BAGS = torch.tensor([0, 3, 1, 2, 2]), torch.tensor([0, 2, 3, 3, 5])


def llama():
    config = hf.LlamaConfig(**SIZES, intermediate_size=64, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config).eval()


@torch.no_grad()
def record_split_model(folder):
    torch.manual_seed(0)
    model = opdeck.inject_model(llama(), tp_size=2, quantize="int8")
    torch.save(model, folder / f"split-{torch.distributed.get_rank()}.pt")
    return model(IDS).logits


@torch.no_grad()
def record(folder):
    torch.manual_seed(0)
    x = torch.randn(3, 40)
    results = {"x": x, "ids": IDS, "indices": BAGS[0], "offsets": BAGS[1]}
    whole = {"policy": Policy(columns="up", row="down")}

    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_positions=8, bos_token_id=0, eos_token_id=0))
    for name, model, mode in (("llama", llama(), "int4"), ("gpt2", gpt2.eval(), "int8")):
        whole[name] = opdeck.inject_model(model, quantize=mode)
        results[name] = model(IDS).logits
    opdeck.save_model(whole["llama"], folder / "llama")
    save_file({k: v.clone() for k, v in whole["gpt2"].state_dict().items()}, folder / "gpt2.state")
    results["split"] = run_on_ranks(record_split_model, 2, folder)[0]

    for bits in (8, 4):
        layer = whole[f"int{bits}"] = opdeck.nn.QuantizedLinear.from_float(nn.Linear(40, 18), bits)
        save_file(layer.state_dict(), folder / f"int{bits}.state")
        results |= {f"int{bits}": layer(x), f"int{bits} values": layer.dequantize()}
    whole["weight"] = layer.weight
    whole["packed"], whole["codes"] = opdeck.ops.pack_weight(x), opdeck.ops.quantize(x, 4, 8)
    results["packed"] = whole["packed"].dequantize()
    results["codes"] = opdeck.ops.dequantize(whole["codes"])

    tables = opdeck.nn.TableBatchedEmbedding.from_float([x.T[:4], x[:, :5]], [8, 4])
    tables.save(folder / "tables.safetensors")
    whole["tables"], results["tables"] = tables, tables(*BAGS)

    parameter = nn.Parameter(x[0].bfloat16())
    optimizer = opdeck.optim.FusedAdamW([parameter], lr=1e-3, compensated=True)
    parameter.grad = x[1].bfloat16()
    optimizer.step()
    torch.save({"parameter": parameter, "state": optimizer.state_dict()}, folder / "adam.state")
    torch.save({**whole, "optimizer": optimizer}, folder / "whole.pt")
    optimizer.step()
    results["adam"] = parameter.float() + optimizer.state[parameter]["compensation"]
    save_file({k: v.contiguous() for k, v in results.items()}, folder / "results.safetensors")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    record(Path(sys.argv[1]))
