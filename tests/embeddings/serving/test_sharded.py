"""Tables over three real gloo ranks, against one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import tensor

from opdeck.nn import ShardedTableBatchedEmbedding, TableBatchedEmbedding
from opdeck.testing import run_on_ranks

FEATURES = [2, 0, 1, 0, 3]


def whole_module(pooling="sum", **options):
    widths = [6] * 4 if pooling == "none" else [6, 1, 40, 17]
    return TableBatchedEmbedding(
        zip([50, 9, 30, 9], widths, [4, 2, 8, 16], strict=True),
        pooling=pooling,
        feature_table_map=FEATURES,
        index_remapping=[None, torch.arange(-1, 9), None, None],
        **options,
    ).fill_random()


def request_of(batch):
    torch.manual_seed(batch)
    lengths = torch.randint(1, 5, (len(FEATURES) * batch,))
    lengths[1::3] = 0
    offsets = torch.cat([tensor([0]), lengths.cumsum(0)]).int()
    return torch.randint(9, (int(offsets[-1]),)), offsets


def error_of(module, *request):
    with pytest.raises(RuntimeError) as caught:
        module(*request)
    return str(caught.value)


def check_values():
    placements = [None, [2, 0, 2, 1], [1, 1, 1, 1]]
    for pooling, placement in itertools.product(["sum", "mean", "none"], placements):
        whole = whole_module(pooling)
        sharded = ShardedTableBatchedEmbedding(whole, placement=placement)
        for batch in (0, 1, 7):
            request = request_of(batch)
            if pooling == "mean":
                request += (torch.rand(len(request[0])),)
            torch.testing.assert_close(sharded(*request), whole(*request), rtol=0, atol=0)
    request = request_of(3)
    with torch.autocast("cpu"):
        output = sharded.half()(*request)
    torch.testing.assert_close(output, whole.half()(*request), rtol=0, atol=0)


def check_faults():
    indices, offsets = request_of(4)
    stray, falling = indices.clone(), offsets.clone()
    stray[[int(offsets[8]), -1]] = 10
    falling[6] = 1
    for pooling, request in itertools.product(
        ["sum", "none"], [(stray, offsets), (indices, falling), (stray, falling)]
    ):
        whole = whole_module(pooling)
        sharded = ShardedTableBatchedEmbedding(whole, placement=[0, 2, 0, 1])
        assert error_of(sharded, *request) == error_of(whole, *request)
        whole.on_bad_index = sharded.on_bad_index = "skip"
        assert torch.equal(sharded(*request), whole(*request))
        assert (sharded.bad_indices, sharded.bad_bags) == (whole.bad_indices, whole.bad_bags)


def check_disagreements():
    rank, whole = dist.get_rank(), whole_module()
    sharded = ShardedTableBatchedEmbedding(whole)
    indices, offsets = request_of(4)
    assert "the same indices" in error_of(sharded, indices.roll(rank), offsets)
    assert "the same indices" in error_of(sharded, *request_of(rank + 1))
    message = error_of(sharded, indices.float() if rank == 1 else indices, offsets)
    assert ("must have dtype" if rank == 1 else "rank 1 refused") in message
    assert torch.equal(sharded(indices, offsets), whole(indices, offsets))  # still in step
    for placement in ([0, 1, 2], [0, 1, 2, 3]):
        with pytest.raises(ValueError, match="a rank below 3"):
            ShardedTableBatchedEmbedding(whole, placement=placement)


def check_a_subgroup():
    group, whole, request = dist.new_group([1, 2]), whole_module(), request_of(5)
    if dist.get_rank() > 0:
        assert torch.equal(ShardedTableBatchedEmbedding(whole, group)(*request), whole(*request))


def on_each_rank(path):
    for check in (check_values, check_faults, check_disagreements, check_a_subgroup):
        check()
    sharded = ShardedTableBatchedEmbedding(TableBatchedEmbedding.load(path, mmap=True))
    return sharded.local.tables, sharded(*request_of(6))


def test_three_ranks_give_the_single_process_result(kernels, tmp_path):
    whole = whole_module()
    whole.save(tmp_path / "tables")
    held, outputs = zip(*run_on_ranks(on_each_rank, 3, tmp_path / "tables"), strict=True)
    assert sorted(itertools.chain(*held)) == sorted(whole.tables)  # each is on one rank only
    assert all(torch.equal(output, whole(*request_of(6))) for output in outputs)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_distributed"):
        ShardedTableBatchedEmbedding(whole_module())
