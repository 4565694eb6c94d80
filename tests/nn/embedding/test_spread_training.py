import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from nn.embedding.test_training import new, request
from torch.testing import assert_close

from opdeck.nn import ShardedTrainableEmbeddingBags
from opdeck.nn._embedding._placement import plan_placement
from opdeck.testing import run_on_ranks


def joined(requests):
    """The one-process request, and where each rank's indices went."""
    pieces, lengths, start = [[], [], []], [], 0
    for indices, offsets in requests:
        sizes = offsets.diff().view(3, -1)
        for own, part in zip(
            pieces,
            torch.arange(start, start := start + len(indices)).split(sizes.sum(1).tolist()),
            strict=True,
        ):
            own.append(part)
        lengths.append(sizes)
    order = torch.cat([part for own in pieces for part in own])
    offsets = torch.nn.functional.pad(torch.cat(lengths, 1).flatten().cumsum(0), (1, 0))
    return torch.cat([indices for indices, _ in requests])[order], offsets, order


class Model(torch.nn.Module):
    def __init__(self, tables, width):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = tables, torch.nn.Linear(width, 2)

    def forward(self, *inputs):
        return self.head(self.tables(*inputs)).sin()


def follow(whole, sharded, seeds):
    ranks, rank, is_pooled = dist.get_world_size(), dist.get_rank(), whole.pooling != "none"
    theirs, ours = (Model(tables, 36 if is_pooled else 12) for tables in (whole, sharded))
    ours = torch.nn.parallel.DistributedDataParallel(ours)
    for seed in seeds:
        batches = [(seed + 3 * r) % 5 for r in range(ranks)]  # uneven, and one is empty
        requests = [request(10 * seed + r, batch) for r, batch in enumerate(batches)]
        indices, offsets, order = joined(requests)
        counts = [len(each[0]) for each in requests]
        scales = torch.linspace(1, 2, len(indices)).requires_grad_()
        own = scales.detach().split(counts)[rank].requires_grad_()
        expected = theirs(indices, offsets, scales[order] if is_pooled else None)
        actual = ours(*requests[rank], own if is_pooled else None)
        parts = expected.split(batches) if is_pooled else expected[order.argsort()].split(counts)
        assert_close(actual, parts[rank])
        (expected.sum() / ranks).backward(), actual.sum().backward()
        assert_close(ours.module.head.weight.grad, theirs.head.weight.grad)
        if is_pooled:
            assert_close(own.grad / ranks, scales.grad.split(counts)[rank])
    for key, value in sharded.state_dict().items():
        assert_close(getattr(value, "full_tensor", value.clone)(), whole.state_dict()[key])


def tables(rule="adam", pooling="sum"):
    return new(rule, [(50, 12), (7, 12)], pooling=pooling, eps=1e-3)


def _first_run(folder):
    for rule, pooling, placement in (
        ("sgd", "mean", [1, 1]),
        ("rowwise_adagrad", None, [0, "rows"]),
        ("adam", "sum", ["rows", 1]),
    ):
        whole = tables(rule, pooling)
        follow(
            whole, sharded := ShardedTrainableEmbeddingBags(whole, placement=placement), range(5)
        )
    dcp.save(sharded.state_dict(), checkpoint_id=folder)

    indices, offsets = request(0)
    indices[0] = 50 * dist.get_rank()
    with pytest.raises(RuntimeError, match="index 50" if dist.get_rank() else "rank 1 has a bad"):
        sharded(indices, offsets)
    follow(whole, sharded, [5])
    with pytest.raises(ValueError, match="ranks differ"):
        ShardedTrainableEmbeddingBags(whole, placement=[dist.get_rank(), 0])


def _second_run(folder):
    whole, sharded = tables(), ShardedTrainableEmbeddingBags(tables())
    for module in (whole, sharded):
        dcp.load(state := module.state_dict(), checkpoint_id=folder)
        module.load_state_dict(state)
    assert whole.steps == 5
    earlier = copy.deepcopy(whole)
    follow(whole, sharded, range(5, 8))
    sharded.load_state_dict(earlier.state_dict())
    follow(earlier, sharded, [9])


def test_two_ranks_follow_one_process_and_three_resume(tmp_path):
    run_on_ranks(_first_run, 2, tmp_path)
    run_on_ranks(_second_run, 3, tmp_path)


def test_the_planner_balances_bytes_and_lookups():
    shapes, lookups = [(10**6, 8)] + [(10**5, 8)] * 8 + [(100, 8)] * 8, [1] * 9 + [20] * 8
    places = plan_placement(shapes, lookups, 4)
    assert places[0] == "rows"
    assert sorted(places[1:9]) == sorted(places[9:]) == [0, 0, 1, 1, 2, 2, 3, 3]
