"""Sharded tables and optimizers beside tables resume. record_tables.py wrote the files."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from file_steps import ON_WINDOWS
from stored.record_tables import (
    SELECTIONS,
    Model,
    adam_for,
    sharded_tables,
    step_tables,
    train_step,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import opdeck
from opdeck.parallel.training.checkpoint.reader import PortableReader
from opdeck.testing import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FOLDER = Path(__file__).with_name("tables-47f9230")


def expected(name):
    return torch.load(FOLDER / "results.pt")[name]


def load_state_dicts(selection, model, optimizer):
    states = torch.load(FOLDER / f"{selection}.state")
    for part, state in zip((model, optimizer), states, strict=True):
        part.load_state_dict(state)


def load_distributed_checkpoint(selection, model, optimizer):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    # On Windows, torch's own reader opens nothing that was written on Linux.
    reader = PortableReader if ON_WINDOWS else dcp.FileSystemReader
    dcp.load(state, storage_reader=reader(FOLDER / f"{selection}-dcp"))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def load_checkpoint(selection, model, optimizer):
    opdeck.parallel.load_checkpoint(FOLDER / f"{selection}-checkpoint", model, optimizer)


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("load", [load_state_dicts, load_distributed_checkpoint, load_checkpoint])
def test_a_dense_optimizer_resumes_beside_the_tables(selection, load):
    model = Model()
    load(selection, model, optimizer := adam_for(model, selection))
    assert_close(train_step(model, optimizer), expected(selection))


def test_a_fused_optimizer_takes_a_state_that_does_not_list_the_tables():
    model = Model()
    optimizer = adam_for(model, "filtered", opdeck.optim.FusedAdamW)
    load_state_dicts("filtered", model, optimizer)
    assert_close(train_step(model, optimizer), expected("filtered"))


def check_shards():
    rank, loaded = dist.get_rank(), sharded_tables()
    states = [torch.load(FOLDER / f"sharded-{r}.state", weights_only=False) for r in range(2)]
    with pytest.raises(ValueError, match="another rank"):
        loaded.load_state_dict(states[1 - rank])
    loaded.load_state_dict(states[rank])
    pickled = torch.load(FOLDER / f"sharded-{rank}.pt", weights_only=False)
    assert_close(*(each.state_dict()["moments.1"].full_tensor() for each in (pickled, loaded)))
    for tables in (loaded, pickled):
        assert_close(step_tables(tables), expected("sharded"))


def test_each_ranks_pickle_and_state_of_sharded_tables():
    run_on_ranks(check_shards, 2)
