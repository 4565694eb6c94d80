"""What releases stored in the later formats opens whole. record_training.py wrote the files."""

import copy
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from stored.record_training import (
    BAGS,
    EIGHT_BIT_OPTIMIZERS,
    IDS,
    TABLE_OPTIMIZERS,
    llama,
    logits_of,
    train_step,
)
from torch import nn
from torch.testing import assert_close

import opdeck
from opdeck.nn import TrainableEmbeddingBags
from opdeck.testing import run_on_ranks

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/training.safetensors"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def results(folder):
    return load_file(folder / "training.safetensors")


@pytest.fixture
def modules(folder):
    return torch.load(folder / "modules.pt", weights_only=False)


def assert_logits(model, expected):
    # Another processor's last bit can move one activation code.
    assert_close(logits_of(model), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["bert", "mixtral", "t5", "float", "loaded", "lora"])
def test_a_pickled_model(results, modules, name):
    assert_logits(modules[name], results[name])
    assert_logits(copy.deepcopy(modules[name]), results[name])


def test_a_pickled_model_generates_on_graphs(modules):
    model, lengths = modules["loaded"], {"min_new_tokens": 12, "max_new_tokens": 12}
    tokens = model.generate(IDS, **lengths)
    assert opdeck.inject.execution_path(model) == "a graph for each step"
    assert torch.equal(tokens, type(model).generate(model, IDS, **lengths))


def test_a_sharded_folder(folder, results):
    for load in (opdeck.load_model, hf.AutoModelForCausalLM.from_pretrained):
        assert_logits(load(folder / "sharded"), results["loaded"])


@pytest.mark.parametrize("name", TABLE_OPTIMIZERS)
def test_trainable_tables_resume(folder, results, name):
    loaded = TrainableEmbeddingBags([(4, 8), (3, 5)], optimizer=name, lr=0.1)
    loaded.load_state_dict(torch.load(folder / f"tables-{name}.state"))
    for tables in (loaded, torch.load(folder / f"tables-{name}.pt", weights_only=False)):
        tables(*BAGS).square().sum().backward()
        assert_close(tables(*BAGS), results[f"tables {name}"])


def test_pickled_tables_with_sparse_gradients(results, modules):
    tables = modules["sparse tables"]
    assert modules["named"].tables is tables
    assert_close(output := tables(*BAGS), results["sparse tables"])
    output.sum().backward()
    assert tables.weights[0].grad.to_dense()[:, 0].tolist() == [1, 1, 0, 1]


def test_a_quantized_bag(folder, results, modules):
    loaded = opdeck.inject_model(nn.Sequential(nn.EmbeddingBag(40, 8)), quantize="int8")
    loaded.load_state_dict(torch.load(folder / "bag.state"))
    for bag in (loaded, modules["bag"]):
        assert_close(bag(IDS), results["bag"])


@pytest.mark.parametrize("name", EIGHT_BIT_OPTIMIZERS)
def test_eight_bit_state_resumes(folder, results, name):
    stored = torch.load(folder / f"{name}.pt", weights_only=False)
    loaded = getattr(opdeck.optim, name)([copy.deepcopy(stored["parameter"])], state_bits=8)
    loaded.load_state_dict(copy.deepcopy(stored["state"]))
    for optimizer in (loaded, stored["whole"]):
        (parameter,) = optimizer.param_groups[0]["params"]
        before, parameter.grad = parameter.detach().clone(), results["gradients"][3].clone()
        optimizer.step()
        move, expected = parameter - before, results[f"{name} move"]
        if name == "FusedLamb":  # it steps by the moments as it has just rounded them, at random
            assert (move - expected).norm() < 0.03 * expected.norm()
        else:
            assert_close(move, expected)


def check_checkpoint(folder):
    results = load_file(folder / "training.safetensors")
    torch.manual_seed(1)
    model = opdeck.inject_model(llama(), tp_size=2)
    optimizer = opdeck.optim.FusedAdamW(model.parameters())
    assert opdeck.parallel.load_checkpoint(folder / "checkpoint", model, optimizer) == {"epoch": 3}
    assert_close(logits_of(model), results["checkpoint"])
    train_step(model, optimizer)
    assert_close(logits_of(model), results["checkpoint resumed"], atol=1e-4, rtol=0)


def test_a_checkpoint(folder):
    run_on_ranks(check_checkpoint, 2, folder)
