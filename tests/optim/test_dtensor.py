"""Sharded parameters train as unsharded ones do under torch's AdamW."""

import copy

import pytest
import torch
from torch.testing import assert_close

from opdeck.optim import FusedAdamW
from opdeck.testing import run_on_ranks


def _sharded_tensors(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    layouts = [((5, 4), Shard(0)), ((3, 7), Shard(1)), ((1, 3), Shard(0)), ((6,), Replicate())]
    whole = [torch.randn(shape, requires_grad=True) for shape, _ in layouts]
    sharded = [
        torch.nn.Parameter(distribute_tensor(tensor.detach().clone(), mesh, [placement]))
        for tensor, (_, placement) in zip(whole, layouts, strict=True)
    ]
    options = {"lr": 0.1, "eps": 0.1, "amsgrad": True}
    ours, theirs = FusedAdamW(sharded, **options), torch.optim.AdamW(whole, **options)
    for step in range(4):
        for tensor, param in zip(whole, sharded, strict=True):
            tensor.grad = torch.randn_like(tensor)
            param.grad = distribute_tensor(tensor.grad * 8, mesh, param.placements)
            if step == 2:  # each rank has half of the sum
                param.grad = DTensor.from_local(tensor.grad * 4, mesh, [Partial()])
        ours.grad_scale = torch.tensor(8.0)
        with CommDebugMode() as collectives:
            ours.step()
        assert (collectives.get_total_counts() > 0) == (step == 2)
        theirs.step()
        assert_close([p.full_tensor() for p in sharded], whole)
        assert_close([p.grad.full_tensor() for p in sharded], [t.grad for t in whole])

    state = ours.state[sharded[0]]
    assert state["exp_avg"].placements == (Shard(0),)
    state["exp_avg"] = state["exp_avg"].redistribute(mesh, [Replicate()])
    with pytest.raises(RuntimeError, match="must be placed alike"):
        ours.step()
    assert_close([p.full_tensor() for p in sharded], whole)


def _fully_sharded_model(mesh, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp import fully_shard

    whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    theirs = torch.optim.AdamW(whole.parameters(), lr=0.1)
    ours = torch.optim.AdamW(sharded.parameters(), lr=0.1)
    for cls in (FusedAdamW, FusedAdamW, torch.optim.AdamW):
        # Each turn resumes from a distributed checkpoint of the turn before.
        x = torch.randn(8, 4)
        for model, optimizer in ((whole, theirs), (sharded, ours)):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        checkpoint.save(state_dict.get_optimizer_state_dict(sharded, ours), checkpoint_id=folder)
        ours = cls(sharded.parameters())
        saved = state_dict.get_optimizer_state_dict(sharded, ours)
        checkpoint.load(saved, checkpoint_id=folder)
        state_dict.set_optimizer_state_dict(sharded, ours, saved)
        torch.distributed.barrier()
    assert_close([p.full_tensor() for p in sharded.parameters()], list(whole.parameters()))


def _on_each_rank(folder):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    _sharded_tensors(mesh)
    _fully_sharded_model(mesh, folder)
    return "done"


def test_dtensors_and_fsdp_on_two_ranks(tmp_path):
    assert run_on_ranks(_on_each_rank, 2, tmp_path) == ["done", "done"]
