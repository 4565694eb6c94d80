"""Pickles subclasses, and parts of tensor-parallel models: `python -m stored.record_parts DIR`.

Run it in tests/, with a release's opdeck on PYTHONPATH. Each object is stored with its result.
"""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from stored.record_tensor_parallel import SIZES, whole_model
from torch import nn

import opdeck
from opdeck.testing import run_on_ranks

IDS = torch.tensor([[3, 15, 20, 1, 5]])
BAGS = torch.tensor([0, 3, 1, 2, 2]), torch.tensor([0, 2, 3, 3, 5])
X = torch.linspace(-1, 1, 24).view(1, 2, 12)


class Linear(opdeck.nn.QuantizedLinear):
    pass


class Served(opdeck.nn.TableBatchedEmbedding):
    pass


class Trained(getattr(opdeck.nn, "TrainableEmbeddingBags", nn.Module)):
    pass


class Sharded(getattr(opdeck.nn, "ShardedTrainableEmbeddingBags", nn.Module)):
    pass


def result_of(module):
    """Tables that train take a step first."""
    if isinstance(module, Trained | Sharded):
        module(*BAGS).square().sum().backward()
    if isinstance(module, Served | Trained | Sharded):
        return module(*BAGS).detach()
    if isinstance(module, hf.PreTrainedModel):
        return module(IDS)[0].detach()
    return module(X).detach()


def train_step(model, optimizer):
    """Returns the logits after it."""
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model(IDS, labels=IDS).logits.detach()


def sharded(model, **options):
    return opdeck.inject_model(model, tp_size=2, **options)


def record(folder):
    torch.manual_seed(0)
    rows = [torch.randn(4, 8), torch.randn(3, 8)]
    modules = {
        "linear": Linear.from_float(nn.Linear(12, 4)),
        "served": Served.from_float(rows, 8),
        "inner model": sharded(whole_model("qwen3")).model,
        "block": sharded(whole_model("gpt2")).transformer.h[0].mlp,
        "head": sharded(whole_model("qwen3"), quantize="int8").lm_head,
    }
    if hasattr(Trained, "from_float"):
        modules["trained"] = Trained.from_float(rows, optimizer="adam")
        modules["sharded"] = Sharded(modules["trained"], placement=["rows", 1])
    torch.save(modules, folder / f"parts-{dist.get_rank()}.pt")
    results = {name: result_of(module) for name, module in modules.items()}

    bert = hf.BertForMaskedLM(
        hf.BertConfig(**SIZES, intermediate_size=8, max_position_embeddings=8)
    )
    bert, gpt2 = sharded(bert.eval()), sharded(whole_model("gpt2"))
    first = torch.optim.SGD(bert.parameters(), lr=0.1, momentum=0.9)
    last = opdeck.optim.FusedAdamW(gpt2.parameters(), lr=0.01, eps=1e-3)
    runs = {"bert": (bert, first), "gpt2": (gpt2, last)}
    for run in runs.values():
        train_step(*run)
    torch.save(
        (first, runs, copy.deepcopy(last.state_dict())), folder / f"runs-{dist.get_rank()}.pt"
    )
    results |= {name: train_step(*run) for name, run in runs.items()}
    torch.save(results, folder / f"parts-results-{dist.get_rank()}.pt")


if __name__ == "__main__":
    from stored import record_parts  # so that the pickles name its classes by that module

    run_on_ranks(record_parts.record, 2, Path(sys.argv[1]).resolve())
