import copy
import gc
import io
import pickle
import random
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from embeddings.training.mixed_training import FEATURES as BAG_FEATURES
from embeddings.training.mixed_training import Bags, check_a_run, draw_request, whole_state
from embeddings.training.test_trainable import new, request, train
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

from opdeck.embeddings.training.sharding.placement import plan_placement
from opdeck.nn import CachedEmbeddingBags, ShardedTrainableEmbeddingBags, TrainableEmbeddingBags
from opdeck.parallel import clip_grad_norm_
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
    assert_close(whole_state(sharded), whole.state_dict())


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


def drawn_runs_follow_torch_under_a_scheduler():
    for seed, placement in enumerate([[0, 1, "rows"], [1, 1, 1], ["rows", 0, 0]] * 3):
        check_a_run(seed, partial(ShardedTrainableEmbeddingBags, placement=placement))


def the_whole_tables_are_let_go():
    table = weakref.ref((whole := tables()).weights[0])
    sharded = ShardedTrainableEmbeddingBags(whole)
    assert sharded.optimizer is whole.optimizer
    del whole
    gc.collect()
    assert table() is None


def a_state_is_whole_or_refused(folder):
    whole = train(tables(), range(2))
    sharded = ShardedTrainableEmbeddingBags(whole, placement=["rows", 1])
    if dist.get_rank() == 0:
        state = sharded.state_dict()
        for part in (state, {key: value.cpu().clone() for key, value in state.items()}, sharded):
            with pytest.raises(RuntimeError, match=r"only a shard.*save_checkpoint"):
                torch.save(part, io.BytesIO())
        with pytest.raises(RuntimeError, match="needs the whole"):
            state["weights.1"].sum()
        with pytest.raises(ValueError, match="one rank's shard"):
            tables().load_state_dict(state)
    assert_close(pickle.loads(pickle.dumps(whole_state(sharded))), whole.state_dict())
    assert_close(whole_state(copy.deepcopy(sharded)), whole.state_dict())

    dcp.async_save(
        get_model_state_dict(torch.nn.Sequential(sharded)), checkpoint_id=folder
    ).result()
    other = torch.nn.Sequential(ShardedTrainableEmbeddingBags(tables(), placement=[0, "rows"]))
    with pytest.raises(ValueError, match="cannot fill"):
        other[0].load_state_dict(sharded.state_dict())
    state = {key: torch.empty_like(value) for key, value in other.state_dict().items()}
    dcp.load(state, checkpoint_id=folder)
    other.load_state_dict(state)
    assert_close(whole_state(other[0]), whole.state_dict())


def torchs_state_dict_functions_reach_the_tables_under_ddp(folder):
    def under_ddp(whole, placement):
        model = Model(ShardedTrainableEmbeddingBags(whole, placement=placement), 36)
        return torch.nn.parallel.DistributedDataParallel(model)

    def target():
        return under_ddp(tables(), [0, "rows"])

    def optimizer_for(model):
        return torch.optim.Adam(model.parameters())

    saved = train(under_ddp(tables(), ["rows", 1]), range(2))
    (optimizer := optimizer_for(saved)).step()
    full = get_model_state_dict(saved, options=StateDictOptions(full_state_dict=True))
    assert_close(pickle.loads(pickle.dumps(full)), whole_state(saved.module))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    on_the_first = get_model_state_dict(saved, options=options)
    assert_close(on_the_first, {} if dist.get_rank() else full)
    for state, is_broadcast in ((full, False), (on_the_first, True)):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_broadcast)
        set_model_state_dict(model := target(), state, options=options)
        assert_close(whole_state(model.module), full)

    keys = "model_state_dict", "optim_state_dict"
    dcp.save(dict(zip(keys, get_state_dict(saved, optimizer), strict=True)), checkpoint_id=folder)
    other = optimizer_for(model := target())
    state = dict(zip(keys, get_state_dict(model, other), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, other, **state)
    assert_close(whole_state(model.module), full)
    assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])


def sparse_gradients_follow_torchs_under_ddp():
    torch.manual_seed(0)
    bags = Bags("sum")
    bags.weights[2].requires_grad_(False)
    ours = TrainableEmbeddingBags.from_float(
        [*bags.bags, torch.ones(2, 4)], optimizer=None, feature_table_map=BAG_FEATURES
    )  # no feature reads the last table
    models = [torch.nn.parallel.DistributedDataParallel(Model(t, 16)) for t in (ours, bags)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    torch.manual_seed(dist.get_rank())
    draw = random.Random(dist.get_rank())
    for _ in range(3):
        requests = draw_request(draw), draw_request(draw)
        for model in models:
            model.zero_grad()
            for own, context in zip(requests, (model.no_sync, nullcontext), strict=True):
                with context():
                    model(*own).sum().backward()
        assert ours.weights[0].grad.is_sparse
        for table in bags.weights[:2]:
            table.grad = table.grad.to_dense()
        expected = torch.nn.utils.clip_grad_norm_(models[1].parameters(), 0.5)
        assert expected > 0.5
        assert_close(clip_grad_norm_(models[0].parameters(), 0.5), expected)
        for optimizer in optimizers:
            optimizer.step()
        assert_close(list(ours.weights)[:3], bags.weights)


def only_a_lone_replica_steps_its_tables_under_ddp():
    for module in (tables(), CachedEmbeddingBags(tables(), 50)):
        with pytest.raises(RuntimeError, match="its own replica"):
            torch.nn.parallel.DistributedDataParallel(Model(module, 36))(*request(0))
    alone, _ = dist.new_subgroups(1)
    models = Model(tables(), 36), Model(tables(), 36)
    wrapped = torch.nn.parallel.DistributedDataParallel(models[0], process_group=alone)
    head = sum(parameter.nbytes for parameter in models[0].head.parameters())
    assert wrapped._get_ddp_logging_data()["total_parameter_size_bytes"] == head
    for model in (wrapped, models[1]):
        train(model, range(3))
        torch.optim.AdamW(model.parameters()).step()
    assert_close(*(model.state_dict() for model in models))
    set_model_state_dict(wrapped, state := Model(tables(), 36).state_dict())
    assert_close(models[0].state_dict(), state)


def _checks_on_two_ranks(folder):
    _first_run(folder / "first")
    drawn_runs_follow_torch_under_a_scheduler()
    the_whole_tables_are_let_go()
    a_state_is_whole_or_refused(folder / "whole")
    torchs_state_dict_functions_reach_the_tables_under_ddp(folder / "ddp")
    sparse_gradients_follow_torchs_under_ddp()
    only_a_lone_replica_steps_its_tables_under_ddp()


def test_two_ranks_follow_one_process_and_three_resume(tmp_path):
    run_on_ranks(_checks_on_two_ranks, 2, tmp_path)
    run_on_ranks(_second_run, 3, tmp_path / "first")


def test_bad_arguments_are_named():
    with pytest.raises(RuntimeError, match="init_distributed"):
        ShardedTrainableEmbeddingBags(new("sgd"))
    with pytest.raises(ValueError, match="lookups has 1 entries for 2 tables"):
        plan_placement([(4, 4), (4, 4)], [1], 2)


def test_the_planner_balances_bytes_and_lookups():
    shapes, lookups = [(10**6, 8)] + [(10**5, 8)] * 8 + [(100, 8)] * 8, [1] * 9 + [20] * 8
    places = plan_placement(shapes, lookups, 4)
    assert places[0] == "rows"
    assert sorted(places[1:9]) == sorted(places[9:]) == [0, 0, 1, 1, 2, 2, 3, 3]
