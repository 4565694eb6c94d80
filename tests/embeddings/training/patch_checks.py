"""Run by test_patches.py. Patches last, so each check has a forked process of its own."""

import copy
import multiprocessing
import pickle
import sys
from functools import partial
from types import ModuleType

import pytest
import torch
import torch.distributed as dist

from opdeck._utils.patching import MovedTargetError, Need, install_patches, installed_patches
from opdeck.nn import TableBatchedEmbedding, TrainableEmbeddingBags

BAG = torch.tensor([0, 1]), torch.tensor([0, 2])
STEPPING = "an optimizer of their own does not work with"


def new(optimizer="sgd"):
    return TrainableEmbeddingBags.from_float([torch.ones(3, 2)], optimizer=optimizer, lr=0.5)


def check_that_sparse_tables_train():
    (tables := new(None))(*BAG).sum().backward()
    assert tables.weights[0].grad.to_dense().sum() == 4


def only_stepping_tables_patch_training():
    TableBatchedEmbedding.from_float([torch.ones(3, 2)])(*BAG)
    check_that_sparse_tables_train()
    assert not installed_patches()
    new()
    assert "torch.amp:GradScaler.scale" in [patch.target for patch in installed_patches()]
    assert "torch.distributed.checkpoint" not in sys.modules


def objects_made_before_unpickled_tables(pickled):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([torch.ones(1)], 1.0)
    tables = pickle.loads(pickled)
    with pytest.raises(RuntimeError, match="before GradScaler unscales"):
        scaler.scale(tables(*BAG).sum()).backward()
    optimizer.add_param_group({"params": tables.weights})
    tables.weights[0].grad = torch.ones(3, 2)
    optimizer.step()
    tables(*BAG).sum().backward(inputs=[tables.weights[0]])
    assert tables.weights[0][:, 0].tolist() == [0.5, 0.5, 1]


def an_engine_entry_that_differs_is_left_alone(change):
    def backward(tensor, **_):
        if change == "other arguments":
            torch.autograd._engine_run_backward([tensor], [None], False, False, [tensor], mode=1)

    stock, torch.autograd.backward = torch.autograd.backward, backward
    if change == "removed":
        del torch.autograd._engine_run_backward
    before = dict(vars(torch.autograd))
    with pytest.raises(MovedTargetError, match=f"{STEPPING} torch .*_engine_run_backward"):
        new()
    assert vars(torch.autograd) == before
    torch.autograd.backward = stock
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward
    check_that_sparse_tables_train()


def a_moved_scaler_stops_only_stepping_tables(pickled):
    del torch.amp.GradScaler.scale
    for make in (new, partial(pickle.loads, pickled)):
        with pytest.raises(MovedTargetError, match=f"{STEPPING} torch .*GradScaler.scale"):
            make()
    check_that_sparse_tables_train()


def a_library_imported_later_stops_the_first_step():
    tables = new()
    sys.modules["deepspeed"] = ModuleType("deepspeed")  # a release whose engine is elsewhere
    with pytest.raises(MovedTargetError, match=f"{STEPPING} deepspeed"):
        tables(*BAG).sum().backward()
    assert tables.weights[0].eq(1).all()


def a_moved_sharded_scaler_stops_only_stepping_tables():
    from torch.distributed.fsdp import sharded_grad_scaler

    del sharded_grad_scaler.ShardedGradScaler
    with pytest.raises(MovedTargetError, match="beside ShardedGradScaler"):
        new()
    check_that_sparse_tables_train()


def a_moved_gather_stops_only_distributed_state_dicts():
    from torch.distributed.checkpoint import state_dict

    del state_dict._gather_state_dict
    model = torch.nn.Sequential(new())
    with pytest.raises(MovedTargetError, match="A distributed state dict of embedding tables"):
        state_dict.get_model_state_dict(model)
    assert state_dict.get_model_state_dict(torch.nn.PReLU()).keys() == {"weight"}
    model[0](*BAG).sum().backward()
    assert copy.deepcopy(model).state_dict()["0.steps"] == 1


def ddp_skips_the_tables_beside_the_tensor_parallel_patches(are_tables_first):
    needs = [Need.SELF_STEPPING_TABLES, Need.TENSOR_PARALLEL_MODEL]
    for need in needs if are_tables_first else reversed(needs):
        install_patches(need)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ddp = torch.nn.parallel.DistributedDataParallel(module=(tables := new()))
    for _ in range(2):
        ddp(*BAG).sum().backward()
    assert tables.weights[0][:, 0].tolist() == [0, 0, 1] and tables.weights[0].grad is None


def in_a_fork(check, *args):
    process = multiprocessing.get_context("fork").Process(target=check, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0, (check.__name__, args)


if __name__ == "__main__":
    import torch._dynamo  # an optimizer imports it, which would take each fork seconds

    with open(sys.argv[1], "rb") as file:
        pickled = file.read()
    in_a_fork(only_stepping_tables_patch_training)
    in_a_fork(objects_made_before_unpickled_tables, pickled)
    for change in ("removed", "unused", "other arguments"):
        in_a_fork(an_engine_entry_that_differs_is_left_alone, change)
    in_a_fork(a_moved_scaler_stops_only_stepping_tables, pickled)
    in_a_fork(a_library_imported_later_stops_the_first_step)
    in_a_fork(a_moved_sharded_scaler_stops_only_stepping_tables)
    in_a_fork(a_moved_gather_stops_only_distributed_state_dicts)
    for are_tables_first in (False, True):
        in_a_fork(ddp_skips_the_tables_beside_the_tensor_parallel_patches, are_tables_first)
