"""Stores sharded tables, and optimizers beside tables: `record_tables.py FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import opdeck
from opdeck.nn import ShardedTrainableEmbeddingBags, TrainableEmbeddingBags
from opdeck.testing import run_on_ranks

BAGS = torch.tensor([0, 3, 1, 2, 2]), torch.tensor([0, 2, 3, 3, 5])
PLACEMENT = ["rows", 1]
SELECTIONS = {"all": lambda parameter: True, "filtered": lambda parameter: parameter.requires_grad}


class Model(nn.Module):
    """Its tables lie between dense parameters."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(5))
        self.tables = TrainableEmbeddingBags([(4, 2), (3, 3)], optimizer="adam", lr=0.1)
        self.head = nn.Linear(5, 1)

    def forward(self):
        return self.head(self.gain * self.tables(*BAGS))


def adam_for(model, selection, kind=torch.optim.AdamW):
    return kind(filter(SELECTIONS[selection], model.parameters()), 0.1)


def train_step(model, optimizer):
    """Returns the output after it."""
    model().square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model().detach()


def record_optimizer(folder, selection):
    model = Model()
    train_step(model, optimizer := adam_for(model, selection))
    torch.save((model.state_dict(), optimizer.state_dict()), folder / f"{selection}.state")
    opdeck.parallel.save_checkpoint(folder / f"{selection}-checkpoint", model, optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / f"{selection}-dcp")
    return train_step(model, optimizer)


def sharded_tables():
    return ShardedTrainableEmbeddingBags(Model().tables, placement=PLACEMENT)


def step_tables(tables):
    tables(*BAGS).square().sum().backward()
    return tables(*BAGS).detach()


def record_shards(folder):
    torch.manual_seed(0)
    step_tables(tables := sharded_tables())
    torch.save(tables, folder / f"sharded-{dist.get_rank()}.pt")
    torch.save(tables.state_dict(), folder / f"sharded-{dist.get_rank()}.state")
    return step_tables(tables)


def record(folder):
    torch.manual_seed(0)
    folder.mkdir()
    results = {selection: record_optimizer(folder, selection) for selection in SELECTIONS}
    results["sharded"] = run_on_ranks(record_shards, 2, folder)[0]
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
