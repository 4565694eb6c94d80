"""Tables that step themselves train rightly in other libraries' loops, or are refused."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from embeddings.training.mixed_training import whole_state
from support import aside
from torch import nn
from torch.testing import assert_close

import opdeck
from opdeck.nn import CachedEmbeddingBags, ShardedTrainableEmbeddingBags, TrainableEmbeddingBags
from opdeck.testing import run_on_ranks

ROWS = torch.linspace(-1, 1, 12).view(4, 3)
BAG = torch.tensor([0, 1]), torch.tensor([0, 2])
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}


def new_tables():
    return TrainableEmbeddingBags.from_float([ROWS], optimizer="sgd", lr=0.5)


def rows_of(tables):
    return whole_state(tables)["weights.0"].float()


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.gain = tables, nn.Parameter(torch.ones(3))

    def forward(self):
        return (self.tables(*BAG) * self.gain).sin().sum()


def test_lightnings_fp16_is_refused():
    from lightning.fabric.plugins import MixedPrecision

    model = Model(new_tables())
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="before GradScaler unscales"):
        precision.backward(model(), model)
    assert rows_of(model.tables).equal(ROWS)


def engine_for(model, stage, **config):
    import deepspeed

    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    config["zero_optimization"] |= {"reduce_bucket_size": 100, "allgather_bucket_size": 100}
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def check_that_it_trains(tables, stage):
    engine, plain = engine_for(Model(tables), stage), Model(new_tables())
    optimizer = torch.optim.AdamW([plain.gain], 0.1, weight_decay=0.5)
    for _ in range(3):
        engine.backward(engine())
        engine.step()
        plain().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(rows_of(tables), rows_of(plain.tables))


def check_refusal(tables, reason, stage, **config):
    engine = engine_for(Model(tables), stage, **config)
    before = rows_of(tables)
    with pytest.raises(RuntimeError, match=reason):
        engine.backward(engine())
    assert rows_of(tables).equal(before)


def start_deepspeed():
    os.environ.setdefault("LOCAL_RANK", str(dist.get_rank()))
    opdeck.integrations.deepspeed.install()


def deepspeed_on_one_rank():
    start_deepspeed()
    for stage in (0, 1, 2):
        check_that_it_trains(new_tables(), stage)
        check_refusal(new_tables(), "DeepSpeed's fp16 mode", stage, **FP16)
    check_refusal(CachedEmbeddingBags(new_tables(), 4), "DeepSpeed's fp16 mode", 2, **FP16)

    outside, engine = new_tables(), engine_for(nn.Linear(3, 1), 2, **FP16)
    with pytest.raises(RuntimeError, match="DeepSpeed's fp16 mode"):
        engine.backward(engine(outside(*BAG).half()).sum())
    assert rows_of(outside).equal(ROWS)


def oldest_deepspeed():
    start_deepspeed()
    assert sys.modules["deepspeed"].__version__.startswith("0.18")
    check_that_it_trains(new_tables(), 2)


def deepspeed_on_two_ranks():
    start_deepspeed()
    check_that_it_trains(ShardedTrainableEmbeddingBags(new_tables()), 2)
    check_refusal(ShardedTrainableEmbeddingBags(new_tables()), "DeepSpeed's fp16 mode", 2, **FP16)
    for tables in (new_tables(), CachedEmbeddingBags(new_tables(), 4)):
        check_refusal(tables, "under DeepSpeed, each rank would update its own replica", 2)


def test_deepspeed_on_one_rank():
    run_on_ranks(deepspeed_on_one_rank, 1)


def test_the_oldest_deepspeed_takes_tables_between_dense_parameters():
    with mock.patch.object(sys, "path", [str(aside("deepspeed")), *sys.path]):
        run_on_ranks(oldest_deepspeed, 1)


def test_deepspeed_on_two_ranks():
    run_on_ranks(deepspeed_on_two_ranks, 2)
