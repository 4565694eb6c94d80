"""What each release stored opens whole. record.py wrote the folders."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import opdeck
from opdeck.nn import QuantizedLinear, QuantizedWeight, TableBatchedEmbedding
from opdeck.parallel import Policy
from opdeck.testing import run_on_ranks

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.safetensors"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def results(folder):
    return load_file(folder / "results.safetensors")


@pytest.fixture
def whole(folder):
    return torch.load(folder / "whole.pt", weights_only=False)


@torch.no_grad()
def assert_logits(model, results, name):
    # Another processor's last bit can move one activation code.
    assert_close(model(results["ids"]).logits, results[name], atol=2e-3, rtol=0)


def test_the_model_file_opens_and_migrates(folder, results, tmp_path):
    model = opdeck.load_model(folder / "llama")
    assert_logits(model, results, "llama")
    assert opdeck.save_model(model, tmp_path).is_file()
    assert_close(opdeck.load_model(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_single_file_keeps_its_codes():
    folder = Path(__file__).with_name("bcdf629") / "llama"
    state, stored = opdeck.load_model(folder).state_dict(), load_file(folder / "opdeck.safetensors")
    assert_close({name: state[name] for name in stored}, stored, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_layers_state_dict_and_pickle(folder, results, whole, bits):
    state, loaded = load_file(folder / f"int{bits}.state"), QuantizedLinear(40, 18, bits=bits)
    loaded.load_state_dict(state)
    for layer in (loaded, whole[f"int{bits}"]):
        assert type(layer.weight) is QuantizedWeight
        assert torch.equal(layer.dequantize(), results[f"int{bits} values"])
        assert_close(layer(results["x"]), results[f"int{bits}"])
        assert_close(dict(layer.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_pickled_model(results, whole, name, tmp_path):
    model = whole[name]
    model.save_pretrained(tmp_path)
    copies = (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), opdeck.load_model(tmp_path))
    for each in (model, *copies):
        assert each.lm_head.weight is each.get_input_embeddings().weight
        assert_logits(each, results, name)


def test_a_pickled_model_goes_back_to_float(results, whole):
    model = opdeck.dequantize_model(whole["gpt2"])
    assert type(model.transformer.h[0].mlp.c_fc).__name__ == "Conv1D"
    assert_close(model(results["ids"]).logits, results["gpt2"], atol=1e-2, rtol=0)


def test_a_models_state_dict(folder, results, whole):
    model = opdeck.inject_model(type(whole["gpt2"])(whole["gpt2"].config).eval(), quantize="int8")
    model.load_state_dict(load_file(folder / "gpt2.state"))
    assert_logits(model, results, "gpt2")


def test_a_pickled_model_reads_a_saved_folders_tensors(results, whole, tmp_path):
    copy.deepcopy(model := whole["llama"]).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert not model.load_state_dict(tensors, strict=False).unexpected_keys
    assert_logits(model, results, "llama")


def test_a_pickled_float_model_reads_a_quantized_folders_tensors(tmp_path):
    model = torch.load(Path(__file__).with_name("47f9230") / "modules.pt", weights_only=False)[
        "float"
    ]
    opdeck.inject_model(type(model)(model.config), quantize="int8").save_pretrained(tmp_path)
    assert not model.load_state_dict(load_file(tmp_path / "model.safetensors")).unexpected_keys


def check_split_model(folder):
    model = torch.load(folder / f"split-{dist.get_rank()}.pt", weights_only=False)
    assert_logits(model, results := load_file(folder / "results.safetensors"), "split")
    torch.manual_seed(1)
    fresh = opdeck.inject_model(type(model)(model.config).eval(), tp_size=2, quantize="int8")
    fresh.load_state_dict(model.state_dict())
    assert_logits(fresh, results, "split")


def test_a_pickled_split_model(folder):
    run_on_ranks(check_split_model, 2, folder)


def test_pickled_values(results, whole):
    assert torch.equal(whole["weight"] + 0, results["int4 values"])
    assert torch.equal(whole["packed"].dequantize(), results["packed"])
    assert torch.equal(opdeck.ops.dequantize(whole["codes"]), results["codes"])
    assert whole["policy"] == Policy(columns="up", row="down")


def test_embedding_tables(folder, results, whole):
    for tables in (TableBatchedEmbedding.load(folder / "tables.safetensors"), whole["tables"]):
        assert_close(tables(results["indices"], results["offsets"]), results["tables"])


def test_compensated_adam_resumes(folder, results, whole):
    stored = torch.load(folder / "adam.state")
    resumed = opdeck.optim.FusedAdamW([stored["parameter"]])
    resumed.load_state_dict(stored["state"])
    for optimizer in (resumed, whole["optimizer"]):
        (parameter,) = optimizer.param_groups[0]["params"]
        parameter.grad = results["x"][1].bfloat16()
        optimizer.step()
        total = parameter.float() + optimizer.state[parameter]["compensation"]
        assert_close(total, results["adam"], rtol=2e-5, atol=0)
