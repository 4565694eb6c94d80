"""Stores the formats that came after release bcdf629: `record_training.py FOLDER`.

Run it after record.py, with the same release and folder.
"""

import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import opdeck
from opdeck.nn import NamedEmbeddingBags, TrainableEmbeddingBags
from opdeck.testing import run_on_ranks

SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[3, 9, 27, 1, 5]])
BAGS = torch.tensor([0, 3, 1, 2, 2]), torch.tensor([0, 2, 3, 3, 5])
TABLE_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", "adam")
EIGHT_BIT_OPTIMIZERS = ("FusedAdam", "FusedAdamW", "FusedAdagrad", "FusedLion", "FusedLamb")


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=64)).eval()


def logits_of(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(IDS, **decoder).logits


def record_models(folder, whole, results):
    wide = {**SIZES, "intermediate_size": 64}
    t5 = hf.T5Config(vocab_size=40, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    mixtral = hf.MixtralConfig(**wide, num_key_value_heads=2, num_local_experts=2)
    models = {
        "bert": hf.BertForSequenceClassification(hf.BertConfig(**wide, max_position_embeddings=32)),
        "mixtral": hf.MixtralForCausalLM(mixtral),
        "t5": hf.T5ForConditionalGeneration(t5),
    }
    for name, model in models.items():
        whole[name] = opdeck.inject_model(model.eval(), quantize="int8")
    whole["float"] = opdeck.inject_model(llama())

    sharded = opdeck.inject_model(llama(), quantize="int4")
    sharded.save_pretrained(folder / "sharded", max_shard_size=6000)
    whole["loaded"] = hf.AutoModelForCausalLM.from_pretrained(folder / "sharded")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    whole["lora"] = peft.get_peft_model(opdeck.inject_model(llama(), quantize="int8"), lora).eval()
    results |= {name: logits_of(model) for name, model in whole.items()}


def record_tables(folder, whole, results):
    rows = [torch.randn(4, 8), torch.randn(3, 5)]
    for name in TABLE_OPTIMIZERS:
        tables = TrainableEmbeddingBags.from_float(rows, optimizer=name, lr=0.1)
        tables(*BAGS).square().sum().backward()
        torch.save(tables.state_dict(), folder / f"tables-{name}.state")
        torch.save(tables, folder / f"tables-{name}.pt")
        tables(*BAGS).square().sum().backward()
        results[f"tables {name}"] = tables(*BAGS)
    whole["sparse tables"] = TrainableEmbeddingBags.from_float(rows, optimizer=None)
    whole["named"] = NamedEmbeddingBags(whole["sparse tables"], ["user", "item"])
    results["sparse tables"] = whole["sparse tables"](*BAGS)
    whole["bag"] = opdeck.inject_model(nn.Sequential(nn.EmbeddingBag(40, 8)), quantize="int8")
    torch.save(whole["bag"].state_dict(), folder / "bag.state")
    results["bag"] = whole["bag"](IDS)


def record_eight_bit_state(folder, results):
    gradients = results["gradients"] = torch.randn(4, 300)
    for name in EIGHT_BIT_OPTIMIZERS:
        parameter = nn.Parameter(torch.zeros(300))
        optimizer = getattr(opdeck.optim, name)([parameter], lr=0.01, state_bits=8)
        for gradient in gradients[:3]:
            parameter.grad = gradient.clone()
            optimizer.step()
        stored = {"parameter": parameter, "state": optimizer.state_dict(), "whole": optimizer}
        torch.save(stored, folder / f"{name}.pt")
        before, parameter.grad = parameter.detach().clone(), gradients[3].clone()
        optimizer.step()
        results[f"{name} move"] = parameter - before


def train_step(model, optimizer):
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def record_checkpoint(folder):
    torch.manual_seed(0)
    model = opdeck.inject_model(llama(), tp_size=2)
    optimizer = opdeck.optim.FusedAdamW(model.parameters(), lr=0.01)
    train_step(model, optimizer)
    opdeck.parallel.save_checkpoint(folder / "checkpoint", model, optimizer, {"epoch": 3})
    torch.save(model, folder / f"split-float-{torch.distributed.get_rank()}.pt")
    stored = logits_of(model)
    train_step(model, optimizer)
    return {"checkpoint": stored, "checkpoint resumed": logits_of(model)}


def record(folder):
    torch.manual_seed(0)
    whole, results = {}, {}
    record_models(folder, whole, results)
    record_tables(folder, whole, results)
    record_eight_bit_state(folder, results)
    results |= run_on_ranks(record_checkpoint, 2, folder)[0]
    torch.save(whole, folder / "modules.pt")
    results = {name: value.detach().contiguous() for name, value in results.items()}
    save_file(results, folder / "training.safetensors")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
