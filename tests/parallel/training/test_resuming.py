"""A checkpoint holds all that a resume needs, refuses damage, and keeps out of other files' way."""

import copy
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path, PosixPath, WindowsPath
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from file_steps import (
    ON_WINDOWS,
    before_each_step,
    distinct,
    in_use,
    left_by_kills,
    symlink_or_skip,
)
from parallel import rank_checks
from parallel.comparing import TIED_LLAMA, assert_same_parameters, common_folder
from parallel.tiny_models import VOCABULARY, build
from peft import LoraConfig, get_peft_model
from support import ROOT, run_python
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from opdeck import dequantize_model, inject_model, load_model
from opdeck.nn import (
    QuantizedLinear,
    ShardedTableBatchedEmbedding,
    ShardedTrainableEmbeddingBags,
    TableBatchedEmbedding,
    TrainableEmbeddingBags,
)
from opdeck.optim import FusedAdamW
from opdeck.parallel import load_checkpoint, save_checkpoint
from opdeck.parallel.training.checkpoint import saving
from opdeck.parallel.training.full_state import full_state_dict

checks = rank_checks.RankChecks(__name__)
IDS = torch.randint(3, VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
REQUEST = torch.tensor([1, 7, 3, 3, 0, 2]), torch.tensor([0, 2, 3, 4, 4, 5, 6])
TABLES = [(10, 4), (8, 4), (6, 4)]


def run_checks(labels):
    return rank_checks.run(checks, labels)


def exactly(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def mixed(seed):
    torch.manual_seed(seed)
    quantized = QuantizedLinear.from_float(nn.Linear(128, 128))
    return nn.Sequential(nn.Linear(64, 128), nn.Dropout(0.5), quantized)


@pytest.mark.parametrize("name", ["__0_0.distcp", "rank-0.bin", "opdeck.pt", ".metadata"])
def test_zeroed_bytes_in_any_file_are_refused(tmp_path, name):
    path, other = save_checkpoint(tmp_path, mixed(0)) / name, mixed(1)
    data = path.read_bytes()
    start, count = len(data) // 2, min(4096, len(data) // 8)
    path.write_bytes(data[:start] + bytes(count) + data[start + count :])
    with pytest.raises(ValueError, match="save-1 is damaged"):
        load_checkpoint(tmp_path, other)
    exactly(other.state_dict(), mixed(1).state_dict())


@pytest.mark.parametrize("name", ["checksums.json", "rank-0.bin", "opdeck.pt"])
def test_a_missing_file_is_refused(tmp_path, name):
    (save_checkpoint(tmp_path, mixed(0)) / name).unlink()
    with pytest.raises(ValueError, match=f"is damaged.*{name}"):
        load_checkpoint(tmp_path, mixed(1))


def test_a_single_save_is_not_taken_for_an_empty_folder(tmp_path):
    with pytest.raises(ValueError, match="save-1 is a single save"):
        load_checkpoint(save_checkpoint(tmp_path, mixed(0)), mixed(1))


def test_parameters_that_would_share_a_stored_name_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"module\.weight and weight would have the same name"):
        save_checkpoint(tmp_path, model)


def test_damage_to_a_checkpoint_of_version_1_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests/stored/checkpoint-v1", tmp_path, dirs_exist_ok=True)
    data = bytearray((path := tmp_path / "save-1/__0_0.distcp").read_bytes())
    start = data.index(b"archive/data/0")  # its values end where the next record starts
    data[data.index(b"PK\x07\x08", start) - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"__0_0\.distcp fails its checksum"):
        load_checkpoint(tmp_path, nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2)))


def test_a_checkpoint_of_version_2():
    """Two ranks saved it after one step of SGD, from zeros with gradients of one."""
    model = nn.Sequential(nn.Linear(2, 64), QuantizedLinear.from_float(nn.Linear(64, 2)))
    optimizer = torch.optim.SGD(model[0].parameters(), momentum=0.9)
    assert load_checkpoint(ROOT / "tests/stored/checkpoint-v2", model, optimizer) == {"step": 1}
    exactly(model[0].weight, torch.full((64, 2), -0.5))
    exactly(optimizer.state[model[0].weight]["momentum_buffer"], torch.ones(64, 2))
    exactly(model[1].weight.dequantize(), torch.full((2, 64), 127.0))
    exactly(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))


def test_a_quantized_weight_that_was_changed(tmp_path):
    model, other = mixed(0).eval(), mixed(0).eval()
    model[2].weight.copy_(torch.randn(128, 128))
    save_checkpoint(tmp_path, model)
    load_checkpoint(tmp_path, other)
    exactly(other(x := torch.randn(3, 64)), model(x))
    other[2] = QuantizedLinear.from_float(nn.Linear(128, 96, bias=False))
    other[2].bias = model[2].bias
    with pytest.raises(ValueError, match=r"2\.weight .* has shape \[128, 128\], not \[96, 128\]"):
        load_checkpoint(tmp_path, other)


def adapted(mode, seed):
    torch.manual_seed(0)
    model = inject_model(build(TIED_LLAMA), quantize=mode)
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("ignore:All adapters are already merged")
@pytest.mark.parametrize("mode", ["int4", "int8", None])
def test_adapters_that_were_merged(tmp_path, mode):
    model, other = adapted(mode, 1), adapted(mode, 2)
    unmerged = model(IDS).logits
    save_checkpoint(tmp_path / "unmerged", model)
    model.merge_adapter()
    save_checkpoint(tmp_path / "merged", model)
    load_checkpoint(tmp_path / "merged", other)
    exactly(other(IDS).logits, model(IDS).logits)
    other.unmerge_adapter()
    assert (other(IDS).logits - unmerged).norm() < 0.05 * unmerged.norm()

    save_checkpoint(tmp_path / "unloaded", unloaded := copy.deepcopy(model).merge_and_unload())
    load_checkpoint(tmp_path / "unloaded", fresh := adapted(mode, 3).unload())
    exactly(fresh(IDS).logits, unloaded(IDS).logits)
    load_checkpoint(tmp_path / "unmerged", model)
    exactly(model(IDS).logits, unmerged)


def draws():
    return torch.rand(1).item(), random.random(), np.random.normal()


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@pytest.mark.parametrize("bits", [32, 8])
def test_a_run_with_dropout_goes_on_bit_for_bit(tmp_path, bits):
    def start(seed):
        model = mixed(seed)
        seed_all(seed)
        return model, FusedAdamW(model[0].parameters(), 0.1, state_bits=bits)

    def step(model, optimizer):
        (loss := model(torch.randn(4, 64)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), draws()

    step(*(first := start(0)))
    save_checkpoint(tmp_path, *first)
    expected = [step(*first) for _ in range(3)]
    load_checkpoint(tmp_path, *(second := start(1)))
    assert [step(*second) for _ in range(3)] == expected


def test_on_a_device(tmp_path):
    code = """
        import sys, torch, opdeck
        from opdeck.nn import QuantizedLinear
        from opdeck.parallel import load_checkpoint, save_checkpoint

        device = opdeck.get_accelerator().current_device_name()
        model, other = (QuantizedLinear.from_float(torch.nn.Linear(64, 8)).to(device) for _ in "ab")
        save_checkpoint(sys.argv[1], model)
        expected = model(torch.randn(2, 64, device=device))
        load_checkpoint(sys.argv[1], other)
        assert other.weight.device.type == "sim"
        assert torch.equal(other(torch.randn(2, 64, device=device)), expected)
    """
    run_python(code, tmp_path, DS_ACCELERATOR="sim")


class Counting(nn.Embedding):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


@pytest.mark.parametrize("seen", [{"rows": [1, 2], "path": Path("a")}, torch.arange(3)], ids=type)
def test_extra_state_and_a_sparse_momentum(tmp_path, seen):
    model, other = Counting(5, 2, sparse=True), Counting(5, 2, sparse=True)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, other))
    model(torch.tensor([1, 2])).sum().backward()
    ours.step()
    model.seen = seen
    save_checkpoint(tmp_path, model, ours)
    load_checkpoint(tmp_path, other, theirs)
    assert str(other.seen) == str(seen)
    exactly(theirs.state_dict()["state"], ours.state_dict()["state"])


def test_tables_keep_their_settings_and_refuse_another_optimizers_state(tmp_path):
    def start(rule):
        tables = TrainableEmbeddingBags(TABLES, optimizer=rule, lr=0.5)
        return nn.ModuleDict({"dense": nn.Linear(2, 2), "tables": tables})

    model, other, wrong = start("sgd"), start("sgd"), start(None)
    model["tables"].optimizer.param_groups[0]["lr"] = 0.125
    save_checkpoint(tmp_path, model)
    load_checkpoint(tmp_path, other)
    assert other["tables"].optimizer.param_groups[0]["lr"] == 0.125
    before = copy.deepcopy(wrong.state_dict())
    with pytest.raises(ValueError, match="another optimizer"):
        load_checkpoint(tmp_path, wrong)
    exactly(wrong.state_dict(), before)


def test_a_save_removes_only_the_files_of_earlier_saves(tmp_path):
    first = save_checkpoint(tmp_path, model := mixed(0))
    names = [f"{first.name}/tokenizer.json", "save-0/.metadata", "save-best.partial/opdeck.pt"]
    for name in [*names, "save-5/notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert load_checkpoint(tmp_path, model) == {}
    second = save_checkpoint(tmp_path, model, extra={"step": 2})
    found = {p for p in tmp_path.rglob("*") if p.is_file() and p.parent != second}
    assert found == {tmp_path / name for name in [*names, "save-5/notes.txt"]}
    assert load_checkpoint(tmp_path, model) == {"step": 2}


def test_an_earlier_checkpoint_that_is_open_is_left_to_the_next_save(tmp_path):
    first = save_checkpoint(tmp_path, model := mixed(0), extra={"step": 1})
    with in_use(first / "rank-0.bin"):
        save_checkpoint(tmp_path, model, extra={"step": 2})
        assert load_checkpoint(tmp_path, model) == {"step": 2}
    last = save_checkpoint(tmp_path, model)
    assert list(tmp_path.iterdir()) == [last]


def test_a_checkpoint_from_another_operating_system(tmp_path):
    """torch pickles a path, and neither system can make the other's."""
    folder = tmp_path / "répertoire 一"
    foreign = PosixPath if os.name == "nt" else WindowsPath
    with mock.patch.object(type(folder), "__reduce__", lambda path: (foreign, (str(path),))):
        path = save_checkpoint(folder, model := mixed(0))
    assert foreign.__name__.encode() in (path / ".metadata").read_bytes()
    load_checkpoint(folder, other := mixed(1))
    exactly(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["symbolic link", "junction"])
def test_a_run_that_starts_from_a_link_keeps_the_checkpoint_behind_it(tmp_path, monkeypatch, kind):
    first = save_checkpoint(tmp_path / "first", model := mixed(0), extra={"step": 1})
    symlink_or_skip(first, tmp_path / first.name)
    if kind == "junction":  # which Python follows, but does not call a link
        monkeypatch.setattr(Path, "is_symlink", lambda path: False)
    assert load_checkpoint(tmp_path, model) == {"step": 1}
    save_checkpoint(tmp_path, model, extra={"step": 2})
    assert load_checkpoint(tmp_path, model) == {"step": 2}
    assert load_checkpoint(tmp_path / "first", model) == {"step": 1}


def test_after_a_kill_at_any_step_the_earlier_or_the_newer_checkpoint_loads(tmp_path):
    folder, models, found = tmp_path / "run", [mixed(0), mixed(1)], []
    save_checkpoint(folder, models[0], extra={"step": 0})
    save = lambda: save_checkpoint(folder, models[1], extra={"step": 1})  # noqa: E731
    for left in left_by_kills(save, folder, tmp_path):
        found.append(load_checkpoint(left, model := mixed(2))["step"])
        exactly(model.state_dict(), models[found[-1]].state_dict())
        last = save_checkpoint(left, model)
        assert {path.parent for path in left.rglob("*") if path.is_file()} == {last}
    assert found == sorted(found) and set(found) == {0, 1}


def test_a_second_save_waits_for_the_first(tmp_path):
    first, second, started = mixed(0), mixed(1), []
    with ThreadPoolExecutor(1) as pool:

        def start_the_second():
            if not started and list(tmp_path.glob("*/*.distcp")):
                started.append(pool.submit(save_checkpoint, tmp_path, second))
                assert not wait(started, 0.5).done

        with before_each_step(start_the_second):
            save_checkpoint(tmp_path, first)
        assert started[0].result().name == "save-2"
    load_checkpoint(tmp_path, first)
    exactly(first.state_dict(), second.state_dict())


def test_a_load_that_a_save_overtakes_is_refused(tmp_path):
    save_checkpoint(tmp_path, mixed(0))
    model, stock = mixed(1), dcp.load

    def late(*args, **kwargs):
        save_checkpoint(tmp_path, mixed(2))
        return stock(*args, **kwargs)

    with mock.patch.object(dcp, "load", late), pytest.raises(ValueError, match="load it again"):
        load_checkpoint(tmp_path, model)
    exactly(model.state_dict(), mixed(1).state_dict())


def alone():
    return mock.patch.object(dist, "is_initialized", bool)


@checks.on(2, each=["sgd", "adam"])
def sharded_tables_resume(rule):
    def start(seed, placement):
        torch.manual_seed(seed)
        tables = TrainableEmbeddingBags(TABLES, optimizer=rule, lr=0.5)
        return ShardedTrainableEmbeddingBags(tables, placement=placement) if placement else tables

    def steps(tables):
        for _ in range(2):
            (output := tables(*REQUEST)).square().sum().backward()
        return output.detach()

    steps(ours := start(0, ["rows", 0, 1]))
    ours.optimizer.param_groups[0]["lr"] = 0.125
    others = [start(1, ["rows", 0, 1]), start(2, [1, 1, "rows"]), start(3, None)]
    with common_folder() as folder:
        save_checkpoint(folder, ours, ours.optimizer)
        for other in others:
            load_checkpoint(folder, other, other.optimizer)
    expected = steps(ours)
    for other in others:
        assert_close(steps(other), expected)


@checks.on(2)
def sharded_quantized_tables_resume_on_their_own_placement():
    def start(seed, placement):
        whole = TableBatchedEmbedding([(10, 4, 8)] * 3).fill_random(seed)
        return ShardedTableBatchedEmbedding(whole, placement=placement)

    for placement in ([0, 1, 1], [1, 1, 1]):
        with common_folder() as folder:
            save_checkpoint(folder, ours := start(0, placement))
            load_checkpoint(folder, other := start(1, placement))
            exactly(other(*REQUEST), ours(*REQUEST))
            with pytest.raises(ValueError, match="another placement"):
                load_checkpoint(folder, start(1, [1, 0, 1]))


@checks.on(2)
def each_replica_gets_its_own_buffers_and_random_numbers():
    def start():
        return DistributedDataParallel(nn.BatchNorm1d(3), broadcast_buffers=False)

    model, other, single = start(), start(), nn.BatchNorm1d(3)
    seed_all(dist.get_rank())
    model(torch.randn(4, 3))
    with common_folder() as folder:
        save_checkpoint(folder, model)
        expected = draws()
        load_checkpoint(folder, other)
        assert draws() == expected
        exactly(other.state_dict(), model.state_dict())
        with alone():
            load_checkpoint(folder, single)
    dist.broadcast(model.module.running_mean, 0)
    exactly(single.running_mean, model.module.running_mean)


@checks.on(2)
def the_ranks_of_one_replica_never_get_different_random_numbers():
    whole, sharded = build(TIED_LLAMA), inject_model(build(TIED_LLAMA), tp_size=2)
    with common_folder() as folder:
        seed_all(dist.get_rank())
        save_checkpoint(folder, whole)
        seed_all(5)
        load_checkpoint(folder, sharded)
    dist.all_gather_object(found := [None, None], draws())
    assert found[0] == found[1]


@checks.on(2)
def one_ranks_damage_is_every_ranks_error():
    model = inject_model(build(TIED_LLAMA), tp_size=2)
    with common_folder() as folder:
        path = save_checkpoint(folder, model) / "__1_0.distcp"
        if dist.get_rank() == 0:
            with path.open("rb+") as file:
                file.seek(path.stat().st_size // 2)
                file.write(bytes(4096))
        with pytest.raises(ValueError, match=r"__1_0\.distcp fails its checksum"):
            load_checkpoint(folder, model)


QUANTIZED = {
    "llama": (TIED_LLAMA, {**WIDE, "num_key_value_heads": 2}, "int8"),
    "one key head": ("llama, one key head, biases", WIDE, "int4"),
    "gpt2": ("gpt2", {"hidden_size": 128, "num_attention_heads": 4}, "int4"),
    "mixtral": ("mixtral", {**WIDE, "num_key_value_heads": 2}, "int4"),
    "shards that end inside blocks": (TIED_LLAMA, {}, "int4"),
}


@checks.on(2, each=QUANTIZED)
def quantized_shards_resume_on_any_number_of_ranks(case):
    name, sizes, mode = case

    def start(seed, ranks):
        torch.manual_seed(seed)
        return inject_model(build(name, **sizes), quantize=mode, tp_size=ranks).eval()

    for saved, loaded in ((2, 2), (2, 1), (1, 2)):
        ours, other = start(0, saved), start(1, loaded)
        other(IDS)
        with common_folder() as folder:
            save_checkpoint(folder, ours)
            load_checkpoint(folder, other)
        floats = [full_state_dict(dequantize_model(copy.deepcopy(m))) for m in (other, ours)]
        largest = max(value.abs().max().item() for value in floats[1].values() if value.dim() > 1)
        # Such shards are rounded to int8, by at most half a step.
        bound = 0 if sizes or saved == loaded else largest / 250
        assert_close(*floats, rtol=0, atol=bound)
        expected, actual = (model(IDS).logits for model in (ours, other))
        assert (actual - expected).norm() <= (0.05 * expected.norm() if saved != loaded else 0)


@checks.on(2)
def after_a_kill_at_any_step_a_tensor_parallel_save_opens():
    models = [build(TIED_LLAMA, num_hidden_layers=1, rms_norm_eps=eps) for eps in (1e-5, 0.1)]
    earlier, newer = (inject_model(copy.deepcopy(model), tp_size=2) for model in models)
    with common_folder() as root:
        folder = Path(root, "model")
        earlier.save_pretrained(folder, max_shard_size="60KB")
        save = lambda: newer.save_pretrained(folder, max_shard_size="60KB")  # noqa: E731
        if dist.get_rank():
            save()
            return
        found, left = [], left_by_kills(save, folder, Path(root))
        for each in distinct(left):
            if ON_WINDOWS:  # with no links to switch through, this may have to complete the save
                load_model(each)
            opened = type(models[0]).from_pretrained(each)
            found.append(int(opened.config.rms_norm_eps == 0.1))
            assert_same_parameters(opened, models[found[-1]], rtol=0, atol=0)
        assert set(found) == {0, 1} and len(list(folder.glob("*.safetensors"))) > 1


@checks.on(2)
def an_error_that_cannot_be_pickled_reaches_every_rank():
    error = OSError("no space left", lambda: None) if dist.get_rank() else None
    with (
        common_folder() as folder,
        mock.patch.object(saving, "random_states", side_effect=error, return_value={}),
        pytest.raises((OSError, RuntimeError), match="no space left"),
    ):
        save_checkpoint(folder, mixed(0))


test_on_ranks = checks.as_test()


def test_another_librarys_checkpoint_does_not_restart_the_run(tmp_path):
    import accelerate
    import torch.distributed.checkpoint as dcp
    import transformers

    model = torch.nn.Linear(2, 2)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "torch")
    accelerate.checkpointing.save_accelerator_state(
        tmp_path, [model.state_dict()], [], [], [], process_index=0, step=0
    )
    (tmp_path / "trainer").mkdir()
    transformers.TrainerState().save_to_json(
        tmp_path / "trainer" / transformers.trainer.TRAINER_STATE_NAME
    )
    for folder, advice in {
        "torch": "checkpoint.load",
        "": "load_state",
        "trainer": "resume",
    }.items():
        with pytest.raises(ValueError, match=advice):
            load_checkpoint(tmp_path / folder, model)
