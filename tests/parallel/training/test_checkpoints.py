"""Saving tensor-parallel models, and loading them on other numbers of ranks."""

import copy
import io
import json
import os
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compact_forms import MXFP4, Q4_K, Q6_K, ZEROS, with_compact_weights
from parallel import rank_checks
from parallel.comparing import TIED_LLAMA, assert_same_parameters, common_folder, split
from parallel.tiny_models import VOCABULARY, build
from safetensors.torch import load_file
from support import ROOT
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from opdeck import dequantize_model, inject_model, load_model, save_model
from opdeck.nn import QuantizedWeight
from opdeck.optim import FusedAdamW
from opdeck.parallel import load_checkpoint, save_checkpoint
from opdeck.parallel.parallelize import ParallelConfig, local_shard_ranges, shard_model
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.training import full_state
from opdeck.quantization.formats import compressed_tensors
from opdeck.testing import run_on_ranks

checks = rank_checks.RankChecks(__name__)
IDS = torch.randint(3, VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))
RESUMED = (TIED_LLAMA, "gpt2", "t5", "mixtral")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
GROUPED = {**WIDE, "head_dim": 32, "num_key_value_heads": 2}
QUANTIZED = {
    "llama, int8": (TIED_LLAMA, GROUPED, "int8"),
    "llama, int4": (TIED_LLAMA, GROUPED, "int4"),
    "biases, one key head": ("llama, one key head, biases", {**WIDE, "head_dim": 32}, "int4"),
    "gpt2": ("gpt2", WIDE, "int8"),
    "mixtral": ("mixtral", GROUPED, "int4"),
    "shards that end inside groups": (TIED_LLAMA, {}, "int8"),
    "transposed, shards that end inside groups": ("gpt2", {}, "int4"),
}


def run_checks(labels):
    return rank_checks.run(checks, labels)


def started(name, seed=0, ranks=1):
    torch.manual_seed(seed)
    model = inject_model(build(name), tp_size=ranks)
    return model, FusedAdamW(model.parameters(), 1e-2, eps=1e-4)


def steps(model, optimizer, count):
    losses = []
    for _ in range(count):
        (loss := model(IDS, labels=IDS).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def as_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_on_ranks(folder):
    for name in RESUMED:
        model, optimizer = started(name, ranks=2)
        steps(model, optimizer, 2)
        dcp.save(as_state(model, optimizer), checkpoint_id=folder / name / "torch")
        save_checkpoint(folder / name / "ours", model, optimizer, {"step": 2})
    return resume(folder)


def resume(folder):
    found, ranks = {}, dist.get_world_size() if dist.is_initialized() else 1
    for name in RESUMED:
        model, optimizer = started(name, 1, ranks)
        dcp.load(state := as_state(model, optimizer), checkpoint_id=folder / name / "torch")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        found[name, "torch"] = steps(model, optimizer, 3)
        model, optimizer = started(name, 2, ranks)
        assert load_checkpoint(folder / name / "ours", model, optimizer) == {"step": 2}
        found[name, "ours"] = steps(model, optimizer, 3)
    return found


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_resume_on_one_two_or_three(tmp_path):
    expected = {name: steps(*started(name), 5)[2:] for name in RESUMED}
    on_two = run_on_ranks(save_on_ranks, 2, tmp_path)[0]
    for found in (on_two, resume(tmp_path), run_on_ranks(resume, 3, tmp_path)[0]):
        for (name, way), losses in found.items():
            assert losses == pytest.approx(expected[name], abs=1e-4), (name, way)


def save_and_die(folder):
    model, optimizer = started(TIED_LLAMA, ranks=2)
    for step in (1, 2):
        steps(model, optimizer, 1)
        if step == 2 and dist.get_rank() == 1:  # its file is written, and not yet on disk
            os.fsync = lambda _: psutil.Process().kill()
        save_checkpoint(folder, model, optimizer, {"step": step})


def test_a_rank_killed_during_a_save_leaves_the_earlier_checkpoint(tmp_path):
    with pytest.raises(RuntimeError, match="rank 1 died"):
        run_on_ranks(save_and_die, 2, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("save*")) == ["save-1", "save-2.partial"]
    model, optimizer = started(TIED_LLAMA, 1)
    assert load_checkpoint(tmp_path, model, optimizer) == {"step": 1}
    assert steps(model, optimizer, 2) == pytest.approx(steps(*started(TIED_LLAMA), 3)[1:], abs=1e-4)
    save_checkpoint(tmp_path, model, optimizer)
    assert [path.name for path in tmp_path.iterdir()] == ["save-2"]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    model, optimizer = started(TIED_LLAMA)
    assert load_checkpoint(tmp_path / "new", model, optimizer) is None
    steps(model, optimizer, 1)
    path = save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(ValueError, match=r"extra or the optimizer holds a .*Path"):
        save_checkpoint(tmp_path, model, extra={"where": tmp_path})
    with pytest.raises(ValueError, match="optimizer has a parameter that the model has not"):
        save_checkpoint(tmp_path, copy.deepcopy(model), optimizer)
    with pytest.raises(ValueError, match=r"only the checkpoint has model\.embed_tokens"):
        load_checkpoint(tmp_path, build("gpt2"))
    with pytest.raises(ValueError, match=r"has shape \[70, 72\], not \[71, 72\]"):
        load_checkpoint(tmp_path, build(TIED_LLAMA, intermediate_size=71))
    other, fresh = started(TIED_LLAMA, 1)
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match="other groups of parameters"):
        load_checkpoint(tmp_path, other, FusedAdamW(list(other.parameters())[1:]))
    for name in ("__0_0.distcp", ".metadata", "opdeck.pt"):
        (path / name).write_bytes((path / name).read_bytes()[:-400])
        with pytest.raises(ValueError, match="is damaged"):
            load_checkpoint(tmp_path, other, fresh)
    assert_same_parameters(other, before, rtol=0, atol=0)
    assert not fresh.state


def test_a_checkpoint_of_version_1():
    """Two ranks saved it after one step of AdamW, from zeros with gradients of one."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    assert load_checkpoint(ROOT / "tests/stored/checkpoint-v1", model, optimizer) == {"step": 1}
    assert optimizer.param_groups[0]["lr"] == 0.5
    for parameter in model.parameters():
        assert_close(parameter, torch.full_like(parameter, -0.5))
        assert_close(optimizer.state[parameter]["exp_avg"], torch.full_like(parameter, 0.1))
        assert optimizer.state[parameter]["step"] == 1


@checks.on(4)
def from_fsdp_to_one_process():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    stock = build(TIED_LLAMA)
    ours = fully_shard(split(stock, tp_size=1, device_mesh=mesh["tp"]), mesh=mesh["dp"])
    optimizer = FusedAdamW(ours.parameters(), 1e-2, eps=1e-4)
    steps(ours, optimizer, 2)
    with common_folder() as folder:
        save_checkpoint(folder, ours, optimizer)
        ours.save_pretrained(folder)
        dist.barrier()
        assert_same_parameters(ours, type(stock).from_pretrained(folder), rtol=0, atol=0)
        other, fresh = started(TIED_LLAMA, 1, ranks=4)
        load_checkpoint(folder, other, fresh)
        assert steps(other, fresh, 2) == pytest.approx(steps(ours, optimizer, 2), abs=1e-4)


def saved_alone(model, folder):
    with mock.patch.object(dist, "is_initialized", bool):  # or only the first rank writes
        model.save_pretrained(folder)
    return folder


def tensors_in(folder):
    return {k: t for path in Path(folder).glob("*.safetensors") for k, t in load_file(path).items()}


@checks.on(2, 3, each=[*RESUMED, "bert", "gpt-oss"])
def save_pretrained_writes_the_unsharded_folder(name):
    stock = build(name)
    ours = split(stock)
    with common_folder() as folder:
        expected = Path(saved_alone(stock, f"{folder}/{dist.get_rank()}"))
        for size, is_whole in (("30KB", False), ("5GB", True)):
            ours.save_pretrained(folder, max_shard_size=size)
            assert Path(folder, "model.safetensors").exists() == is_whole
            assert_close(tensors_in(folder), tensors_in(expected), rtol=0, atol=0)
            assert_same_parameters(type(stock).from_pretrained(folder), stock, rtol=0, atol=0)
            dist.barrier()
        configs = (json.loads(Path(f, "config.json").read_bytes()) for f in (folder, expected))
        assert next(configs) == next(configs)


@checks.on(2)
def no_rank_holds_the_whole_model_while_it_saves():
    ours, stock = split(build(TIED_LLAMA, num_hidden_layers=16)), full_state._gather
    gathered, peaks = weakref.WeakSet(), []

    def watched(tensor):
        gathered.add((found := stock(tensor)).untyped_storage())
        peaks.append(sum(storage.nbytes() for storage in gathered))
        return found

    with (
        common_folder() as folder,
        mock.patch.object(full_state, "_gather", watched),
        mock.patch("opdeck.integrations.transformers.saving.tensor_parallel._LEAST_BYTES", 0),
    ):
        ours.save_pretrained(folder)
    assert 0 < max(peaks) < 0.25 * 4 * ours.num_parameters()


@checks.on(2)
def every_rank_learns_that_a_save_failed():
    ours = split(build(TIED_LLAMA))
    with common_folder() as folder, pytest.raises(ValueError, match="as GGUF: it is sharded"):
        save_model(ours, f"{folder}/model.gguf")
    with common_folder() as folder:
        Path(folder, "taken").touch()
        with pytest.raises(OSError, match="taken"):
            ours.save_pretrained(f"{folder}/taken")
    assert ours(IDS).logits.isfinite().all()


def floats_of(model):
    return dequantize_model(copy.deepcopy(model))


@checks.on(2, each=QUANTIZED)
def a_quantized_model_is_saved_whole_and_loads_split(case):
    name, sizes, mode = case
    ours = split(build(name, **sizes), quantize=mode)
    with common_folder() as folder:
        ours.save_pretrained(folder)
        unsharded, again = load_model(folder), load_model(folder, tp_size=2)
    for other in (unsharded, again):
        assert_same_parameters(floats_of(other), floats_of(ours), rtol=1e-6, atol=1e-6)
    expected, actual = (model(IDS).logits for model in (ours, again))
    assert (actual - expected).norm() / expected.norm() < 0.05
    for model in (unsharded, again) if sizes else ():
        kinds = ([isinstance(p, QuantizedWeight) for p in m.parameters()] for m in (model, ours))
        assert next(kinds) == next(kinds)


@checks.on(2, each=["int8", "int4"])
def each_rank_unpacks_only_its_shards(mode):
    whole, unpacked = inject_model(build(TIED_LLAMA, **GROUPED), quantize=mode), []
    stock = compressed_tensors.read

    def read(parts, settings):
        unpacked.append((weight := stock(parts, settings)).numel())
        return weight

    with common_folder() as folder, mock.patch.object(compressed_tensors, "read", read):
        ours = load_model(saved_alone(whole, f"{folder}/{dist.get_rank()}"), tp_size=2)
    own = sum(local_shard(p).numel() for p in ours.parameters() if isinstance(p, QuantizedWeight))
    assert sum(unpacked) == own < 0.51 * whole.num_parameters()
    assert_same_parameters(floats_of(ours), floats_of(whole), rtol=0, atol=0)
    assert_close(ours(IDS).logits, whole(IDS).logits, rtol=0.02, atol=0.05)


@checks.on(2, each={"tiles": [Q4_K, Q6_K, MXFP4], "compressed-tensors": [ZEROS, Q6_K]})
def compact_shards_that_end_between_units(forms):
    sizes = {**GROUPED, "intermediate_size": 768}
    whole = with_compact_weights(build(TIED_LLAMA, **sizes), forms)
    with common_folder() as folder:
        source = saved_alone(whole, f"{folder}/{dist.get_rank()}")
        ours = load_model(source, tp_size=2)
        ours.save_pretrained(f"{folder}/gathered")
        gathered = load_model(f"{folder}/gathered")
        resumed, given = (split(build(TIED_LLAMA, **sizes), quantize="int4") for _ in range(2))
        save_checkpoint(f"{folder}/checkpoint", ours)
        load_checkpoint(f"{folder}/checkpoint", resumed)
    given.load_state_dict(whole.state_dict())
    for model in (ours, gathered, resumed, given):
        assert_same_parameters(floats_of(model), floats_of(whole), rtol=0, atol=0)
    assert [p.nbytes for p in gathered.parameters()] == [p.nbytes for p in whole.parameters()]
    assert torch.equal(resumed(IDS).logits, ours(IDS).logits)


@checks.on(2, each=[TIED_LLAMA, "mixtral"])
def quantized_shards_are_not_taken_for_copies(name):
    ours, other = (split(build(name, **GROUPED), quantize="int8") for _ in range(2))
    with common_folder() as folder:
        dcp.save(get_model_state_dict(ours), checkpoint_id=folder)
        dcp.load(state := get_model_state_dict(other), checkpoint_id=folder)
    set_model_state_dict(other, state)
    assert torch.equal(other(IDS).logits, ours(IDS).logits)
    whole = inject_model(build(name, **GROUPED), quantize="int8")
    other.load_state_dict(get_model_state_dict(whole))
    assert_same_parameters(floats_of(other), floats_of(whole), rtol=0, atol=0)


@checks.on(2)
def a_state_dict_with_its_embedding_and_experts_in_float():
    stock = build("mixtral", **GROUPED)
    ours = split(stock, quantize="int8")
    state = {k: t for k, t in stock.state_dict().items() if "embed" in k or "experts" in k}
    ours.load_state_dict(state, strict=False)
    found = ours.state_dict()
    assert_close({key: found[key].full_tensor() for key in state}, state, rtol=0, atol=0)
    assert ours(IDS).logits.isfinite().all()


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@checks.on(2)
def each_rank_may_pickle_its_own_but_not_load_anothers():
    ours = split(build("gpt2"))
    expected = ours(IDS).logits
    again = torch.load(io.BytesIO(through_a_file(ours)), weights_only=False)
    assert torch.equal(again(IDS).logits, expected)
    dist.all_gather_object(files := [None, None], through_a_file(ours.state_dict()))
    ours.load_state_dict(torch.load(io.BytesIO(files[dist.get_rank()])))
    with pytest.raises(ValueError, match="shard of another rank"):
        ours.load_state_dict(torch.load(io.BytesIO(files[1 - dist.get_rank()])))
    assert torch.equal(ours(IDS).logits, expected)


@checks.on(2, 3, each=[TIED_LLAMA, "gpt2", "t5"])
def plain_shards_as_the_first_release_had_them(name):
    stock, ours = build(name), split(build(name))
    # A model that is about to be quantized is still sharded as then.
    former = copy.deepcopy(stock)
    shard_model(former, ParallelConfig(tp_size=dist.get_world_size()), for_quantization=True)
    assert local_shard_ranges(former).keys() == local_shard_ranges(ours).keys()
    ours.load_state_dict(former.state_dict())
    assert_same_parameters(ours, stock, rtol=0, atol=0)


test_on_ranks = checks.as_test()
