"""A pickle of tables names only public classes, has a version, and leaves derived state out."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from embeddings.training.test_trainable import new, request, train
from torch.testing import assert_close

import opdeck
from opdeck import nn

MODULES = {
    "serving": lambda: new("sgd").quantize([8, 4]),
    "stepping": lambda: train(new("adam"), [0]),
    "sparse": lambda: new(None),
    "cached": lambda: train(nn.CachedEmbeddingBags(new("adam"), 50), [0]),
    "sharded serving": lambda: nn.ShardedTableBatchedEmbedding(new("sgd").quantize()),
    "sharded": lambda: train(nn.ShardedTrainableEmbeddingBags(new("adam")), [0]),
}


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("opdeck"):
            assert module in ("opdeck.nn", "opdeck.ops")
            assert name in getattr(opdeck, module.partition(".")[2]).__all__
        return super().find_class(module, name)


def reopened(value):
    return PublicNamesOnly(io.BytesIO(pickle.dumps(value))).load()


@pytest.mark.parametrize("duplicate", [reopened, copy.deepcopy])
@pytest.mark.parametrize("kind", MODULES)
def test_a_copy_goes_on_as_the_module_does(kind, duplicate):
    named = nn.NamedEmbeddingBags(tables := MODULES[kind](), list("abc"))
    other = duplicate(named).tables
    assert repr(other) == repr(tables)
    if "serving" not in kind:
        train(tables, [1]), train(other, [1])
    assert_close(other(*request(2)), tables(*request(2)), rtol=0, atol=0)
    assert_close(other.state_dict(), tables.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Seems like")
@pytest.mark.parametrize("kind", ["stepping", "cached", "sharded"])
def test_a_scheduler_pickled_with_the_tables_still_reaches_them(kind):
    tables = MODULES[kind]()
    tables, schedule = reopened((tables, torch.optim.lr_scheduler.StepLR(tables.optimizer, 1, 0.0)))
    before = copy.deepcopy(tables.state_dict()["weights.0"])
    schedule.step()
    assert_close(train(tables, [1]).state_dict()["weights.0"], before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", MODULES)
def test_a_stored_pickle_of_todays_version_opens(kind):
    """The file has `{kind: make() for kind, make in MODULES.items()}`."""
    stored = torch.load(Path(__file__).with_name("modules-0.2.0.pt"), weights_only=False)[kind]
    fresh = MODULES[kind]()
    if "serving" not in kind:
        train(stored, [1]), train(fresh, [1])
    assert type(stored) is type(fresh)
    assert_close(stored(*request(2)), fresh(*request(2)))


def test_the_cache_is_left_out():
    host = nn.TrainableEmbeddingBags([(1000, 64)], optimizer="sgd")
    size = len(pickle.dumps(host))
    assert len(pickle.dumps(nn.CachedEmbeddingBags(host, 1000))) < 1.05 * size


@pytest.mark.parametrize("kind", MODULES)
def test_a_later_version_is_refused(kind, monkeypatch):
    tables = MODULES[kind]()
    with monkeypatch.context() as later:
        later.setattr(type(tables), "_PICKLE_VERSION", 99)
        pickled = pickle.dumps(tables)
    with pytest.raises(ValueError, match=f"{type(tables).__name__} has version 99"):
        pickle.loads(pickled)
