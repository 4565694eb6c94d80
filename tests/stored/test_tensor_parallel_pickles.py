"""Every release's pickles of tensor-parallel models open as today's objects."""

import copy
import functools
import io
import pickletools
import zipfile
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from parallel import rank_checks
from parallel.comparing import assert_same_parameters, common_folder
from safetensors.torch import load_file
from stored.record_parts import result_of, train_step
from stored.record_tensor_parallel import whole_model
from stored.record_training import logits_of
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.hooks import RemovableHandle

import opdeck
from opdeck._utils import patching
from opdeck.integrations.patches import PATCHES
from opdeck.parallel import TensorParallelPart

STORED = Path(__file__).parent
IDS = torch.tensor([[3, 15, 20, 1, 5]])
FIRST, LATER = ("qwen3", "gpt2", "t5"), ("mixtral", "lora")
MODELS = {"bcdf629": FIRST, "47f9230": FIRST + LATER, "tensor-parallel-v1": FIRST + LATER}
CASES = {f"{folder}, {name}": (folder, name) for folder in MODELS for name in MODELS[folder]}

checks = rank_checks.RankChecks(__name__)


def run_checks(labels):
    return rank_checks.run(checks, labels)


@functools.cache
def opened(folder, name):
    return torch.load(STORED / folder / f"{name}-{dist.get_rank()}.pt", weights_only=False)


def pickled_anew(model):
    """Checks that the pickle names no inner module of opdeck's, and opens it."""
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        data = archive.read("archive/data.pkl")
    names = {name for opcode, name, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    ours = {name for name in names if name.startswith("opdeck")}
    assert "opdeck.parallel TensorParallelPart" in ours
    inner = {name for name in ours if name.startswith(("opdeck.parallel.", "opdeck._migrations"))}
    assert not inner, inner
    file.seek(0)
    return torch.load(file, weights_only=False)


@checks.on(2, each=CASES)
def a_float_model_trains_saves_and_pickles_anew(case):
    folder, name = case
    model, optimizer = opened(folder, "tensor-parallel")[name]
    whole = whole_model(name)
    whole.load_state_dict(torch.load(STORED / folder / "tensor-parallel.state")[name])
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    for each, its in ((model, optimizer), (whole, torch.optim.SGD(whole.parameters(), lr=0.1))):
        output = each(IDS, labels=IDS)
        assert isinstance(output.logits, DTensor) == (each is model and name == "lora")
        output.loss.backward()
        its.step()
    assert_same_parameters(model, whole)
    again = pickled_anew(model)
    assert_close(again(IDS, labels=IDS).loss, whole(IDS, labels=IDS).loss)
    with pytest.raises(RuntimeError, match="needs the whole model"):
        again.resize_token_embeddings(30)
    if name != "lora":
        with common_folder() as saved:
            model.save_pretrained(saved)
            dist.barrier()
            assert_same_parameters(type(whole).from_pretrained(saved), whole)


@checks.on(2, each=["bcdf629", "47f9230"])
def a_quantized_model(folder):
    model, results = opened(folder, "split"), load_file(STORED / folder / "results.safetensors")
    fresh = opdeck.inject_model(type(model)(model.config).eval(), tp_size=2, quantize="int8")
    fresh.load_state_dict(model.state_dict())
    shapes = [{name: p.shape for name, p in m.named_parameters()} for m in (model, fresh)]
    assert shapes[0] == shapes[1]
    assert isinstance(model.model.norm.weight, DTensor)
    with pytest.raises(RuntimeError, match="only a shard"):
        model.lm_head.weight.dequantize()
    with common_folder() as saved:
        model.save_pretrained(saved)
        dist.barrier()
        loaded = opdeck.load_model(saved, tp_size=2)
    for each in (model, fresh, loaded, pickled_anew(model), pickled_anew(loaded)):
        # Another processor's last bit can move one activation code.
        assert_close(logits_of(each), results["split"], atol=2e-3, rtol=0)


@checks.on(2, each=["bcdf629", "47f9230"])
def parts_of_models_and_subclasses(folder):
    results = opened(folder, "parts-results")
    for name, module in opened(folder, "parts").items():
        copies = [copy.deepcopy(module), module]
        if name in ("inner model", "block", "head"):
            copies.append(pickled_anew(module))
        for each in copies:
            each.load_state_dict(each.state_dict())
            assert_close(
                result_of(each), results[name], atol=2e-3 if name == "head" else 1e-5, rtol=0
            )
    assert list(opened(folder, "parts")["linear"].state_dict()) == ["bias", "packed", "format"]


@checks.on(2, each=["bcdf629", "47f9230"])
def optimizers_resume_before_or_after_their_models(folder):
    results = opened(folder, "parts-results")
    _, runs, state = opened(folder, "runs")
    model, _ = runs["gpt2"]
    weights = copy.deepcopy(model.state_dict())
    for name, run in runs.items():
        assert_close(train_step(*run), results[name])
    head = runs["bert"][0].cls.predictions
    assert head.bias is head.decoder.bias

    model.load_state_dict(weights)
    (optimizer := opdeck.optim.FusedAdamW(model.parameters())).load_state_dict(state)
    assert_close(train_step(model, optimizer), results["gpt2"])


@checks.on(2, each=["47f9230", "tensor-parallel-v1"])
def quantized_layers_that_were_transposed(folder):
    model, whole = opened(folder, "tensor-parallel")["gpt2 in int8"], whole_model("gpt2")
    whole.load_state_dict(torch.load(STORED / folder / "tensor-parallel.state")["gpt2"])
    block, expected = model.transformer.h[0], whole.transformer.h[0]
    for name in ("attn.c_attn.weight", "mlp.c_proj.weight"):
        values = block.get_parameter(name).full_tensor()
        assert_close(values, expected.get_parameter(name).T, atol=1e-3, rtol=0)
    assert_close(model(IDS).logits, whole(IDS).logits, atol=0.01, rtol=0)


def moved(target):
    (patch,) = (patch for patch in PATCHES if patch.target.endswith(target))
    return mock.patch.dict(patching._failures, {patch: "it has moved"})


@checks.on(2)
def a_moved_target_stops_only_its_feature():
    model = opdeck.inject_model(whole_model("qwen3"), tp_size=2)
    with moved(":Module.__setstate__"), moved(":LoraLayer.__init__"):
        with pytest.raises(patching.MovedTargetError, match="an earlier release's pickle"):
            torch.load(STORED / "47f9230" / f"split-{dist.get_rank()}.pt", weights_only=False)
        with pytest.raises(patching.MovedTargetError, match="LoRA on a tensor-parallel model"):
            peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        assert torch.equal(pickled_anew(model)(IDS).logits, model(IDS).logits)


@checks.on(2)
def the_model_of_a_checkpoint():
    expected = load_file(STORED / "47f9230" / "training.safetensors")["checkpoint"]
    assert_close(logits_of(opened("47f9230", "split-float")), expected)


@checks.on(2)
def another_ranks_pickle_is_refused():
    with pytest.raises(ValueError, match="cannot open rank"):
        torch.load(STORED / "bcdf629" / f"split-{1 - dist.get_rank()}.pt", weights_only=False)


@checks.on(2)
def new_hooks_do_not_replace_the_collectives():
    model = opdeck.inject_model(whole_model("qwen3"), tp_size=2)
    expected, row = model(IDS).logits, model.model.layers[0].mlp.down_proj
    with mock.patch.object(RemovableHandle, "next_id", max(0, *row._forward_hooks)):
        row.register_forward_hook(lambda *_: None)
    assert torch.equal(model(IDS).logits, expected)


test_on_ranks = checks.as_test()


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match="later release"):
        TensorParallelPart.rebuild(2, "row")
