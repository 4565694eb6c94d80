import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.testing import assert_close

from opdeck.nn import TrainableEmbeddingBags
from opdeck.op_builder import create_op_builder

SHAPES, FEATURES, BATCH = [(50, 16), (7, 36)], [0, 0, 1], 6
RULES = {
    "sgd": "EXACT_SGD",
    "adagrad": "EXACT_ADAGRAD",
    "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD",
    "adam": "ADAM",
}
each_rule = pytest.mark.parametrize("rule", RULES)


def new(rule, shapes=SHAPES, **options):
    torch.manual_seed(0)
    options = {"lr": 0.1, "feature_table_map": FEATURES, **options}
    return TrainableEmbeddingBags.from_float(
        [torch.randn(s) for s in shapes], optimizer=rule, **options
    )


def request(seed, batch=BATCH):
    torch.manual_seed(seed)
    lengths = torch.randint(5, (len(FEATURES), batch))
    parts = [
        torch.randint(SHAPES[t][0], (int(n.sum()),)) for t, n in zip(FEATURES, lengths, strict=True)
    ]
    return torch.cat(parts), F.pad(lengths.flatten().cumsum(0), (1, 0))


def train(module, seeds, **options):
    for seed in seeds:
        module(*request(seed, **options)).sin().sum().backward()
    return module


def plain(tables, indices, offsets, scales, pooling):
    results = []
    for feature, table in enumerate(FEATURES):
        own = offsets[feature * BATCH : (feature + 1) * BATCH + 1]
        rows = F.embedding(indices[own[0] : own[-1]], tables[table], sparse=True)
        rows = rows if scales is None else rows * scales[own[0] : own[-1], None]
        bags = rows.split(own.diff().tolist())
        sums = [bag.sum(0) / max(len(bag) if pooling == "mean" else 1, 1) for bag in bags]
        results.append(rows if pooling is None else torch.stack(sums))
    return torch.cat(results, 0 if pooling is None else 1)


@pytest.mark.parametrize("pooling", ["sum", "mean", None])
@pytest.mark.parametrize("rule", [None, "sgd", "adagrad", "adam"])
def test_against_torchs_sparse_optimizers_under_a_schedule(rule, pooling):
    ours = new(rule, [(50, 12), (7, 12)], pooling=pooling, eps=1e-12)
    tables = [table.detach().clone().requires_grad_() for table in ours.weights]
    kind = {"adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}.get(rule)
    theirs = kind(tables, 0.1, eps=1e-12) if kind else torch.optim.SGD(tables, 0.1)
    optimizers = ours.optimizer or torch.optim.SGD(ours.parameters(), 0.1), theirs
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    for seed in range(5):
        indices, offsets = request(seed)
        scales = [
            torch.linspace(1, 2, len(indices)).requires_grad_() if pooling else None for _ in "ab"
        ]
        results = (
            ours(indices, offsets, scales[0]),
            plain(tables, indices, offsets, scales[1], pooling),
        )
        assert_close(*results)
        for result, optimizer, schedule in zip(results, optimizers, schedules, strict=True):
            result.sin().sum().backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        if pooling:
            assert_close(scales[0].grad, scales[1].grad)
    assert_close(list(ours.weights), tables)
    assert create_op_builder("embedding_training").kernel().name == "cpp"


def fbgemm_module(rule, **options):
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in SHAPES],
        FEATURES,
        optimizer=fbgemm.OptimType[RULES[rule]],
        learning_rate=0.01,
        eps=1e-3,
        **{"weight_decay": 0.1, "weight_decay_mode": fbgemm.WeightDecayMode.L2, **options},
    )
    peer.init_embedding_weights_uniform(-1, 1)
    return peer


@pytest.mark.parametrize("rule", list(RULES)[:3])  # FBGEMM has no Adam on a CPU
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_a_module_from_fbgemm_follows_it_for_a_hundred_steps(rule, decay):
    peer = train(fbgemm_module(rule, weight_decay=decay), range(3))
    ours = TrainableEmbeddingBags.from_fbgemm(peer)
    train(ours, range(3, 103)), train(peer, range(3, 103))
    # On a CPU, FBGEMM's row-wise Adagrad drops the decay of a table that has only one feature.
    count = 1 if decay and rule == "rowwise_adagrad" else 2
    assert_close(
        [table.data for table in ours.weights][:count], peer.split_embedding_weights()[:count]
    )


def test_what_fbgemm_does_otherwise_is_refused():
    with pytest.raises(ValueError, match="no clipping"):
        TrainableEmbeddingBags.from_fbgemm(fbgemm_module("sgd", gradient_clipping=True))


@each_rule
def test_the_thread_count_changes_no_bit(rule):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(
                train(new(rule, dtype=torch.bfloat16), range(2), batch=2000).state_dict()
            )
    finally:
        torch.set_num_threads(before)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("start", "step"), [(1.0, 1e-4), (-1.5, 1e-4), (1e-6, 1e-8)])
def test_updates_too_small_for_the_dtype_add_up(dtype, start, step):
    ours = TrainableEmbeddingBags.from_float(
        [torch.full((8, 512), start, dtype=dtype)], optimizer="sgd", lr=step
    )
    first = ours.weights[0].double().mean()
    for _ in range(200):
        ours(torch.arange(8), torch.tensor([0, 8])).sum().backward()
    assert (first - ours.weights[0].double().mean()).item() == pytest.approx(200 * step, rel=0.03)


def test_a_bad_request_or_rate_changes_nothing():
    ours, (indices, offsets) = new("adam"), request(0)
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(RuntimeError, match="never decrease"):
        ours(indices, offsets.flip(0))
    result, ours.optimizer.param_groups[0]["lr"] = ours(indices.clone(), offsets), torch.nan
    with pytest.raises(ValueError, match="finite"):
        result.sum().backward()
    indices[-1] = 7
    with pytest.raises(RuntimeError, match=rf"index 7 at position {len(indices) - 1} .* table 1"):
        ours(indices, offsets)
    for other, message in ((new("sgd"), "optimizer"), (new("adam", [(50, 16), (8, 36)]), "shape")):
        with pytest.raises(ValueError, match=message):
            ours.load_state_dict(train(other, [0]).state_dict())
    torch.nn.Sequential(ours).requires_grad_(False)
    assert not ours(*request(0)).requires_grad
    assert_close(ours.state_dict(), before, rtol=0, atol=0)


@each_rule
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_training_resumes_exactly(rule, tmp_path):
    first, second = train(new(rule).half(), range(2)), new(rule).half()
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := second.state_dict(), checkpoint_id=tmp_path)
    second.load_state_dict(state)
    torch.save(first, file := io.BytesIO())
    third = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    states = [train(module, range(2, 4)).state_dict() for module in (first, second, third)]
    assert_close(states[1:], states[:1] * 2, rtol=0, atol=0)


def test_version_1_of_the_state_loads():
    ours = new("rowwise_adagrad")
    ours.load_state_dict(torch.load(Path(__file__).with_name("trainable_v1.pt")))
    assert ours.steps == 2
    assert_close(ours.state_dict(), train(new("rowwise_adagrad"), range(2)).state_dict())


@pytest.mark.parametrize("table", [torch.ones(2, 3), torch.nn.EmbeddingBag(2, 3), (2, 3, 8), 2])
def test_the_constructor_takes_only_shapes(table):
    with pytest.raises(TypeError, match=r"must be \(rows, width\)"):
        TrainableEmbeddingBags([table], optimizer="sgd")


def test_quantize_gives_the_serving_module():
    ours = train(new("sgd", pooling="mean"), range(2))
    assert_close(ours.quantize(32)(*request(9)), ours(*request(9)))
    assert_close(ours.quantize(8)(*request(9)), ours(*request(9)), rtol=0, atol=0.02)
