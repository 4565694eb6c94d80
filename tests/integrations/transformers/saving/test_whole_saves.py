"""A save that is killed, raced or given a folder with other files in it."""

import copy
import errno
import gc
import itertools
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest
import torch
import transformers.modeling_utils
from file_steps import (
    ON_WINDOWS,
    before_each_step,
    contents,
    distinct,
    in_use,
    interrupt_at,
    left_by_kills,
    needs_modes,
    symlink_or_skip,
)
from models import first_output
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from opdeck import inject_model, load_model, load_tokenizer
from opdeck.cli import main
from opdeck.integrations.transformers.folders.replacing import complete_interrupted_save

load = AutoModelForCausalLM.from_pretrained
SHARDS = {"max_shard_size": "30KB"}
OTHER = {"rms_norm_eps": 0.1, "eos_token_id": 5}  # so that all the files differ


@pytest.fixture
def build(tiny):
    def build(kind, **changes):
        model = tiny("llama", num_hidden_layers=1, **changes)
        return model if "float" in kind else inject_model(model, quantize=kind[:4])

    return build


def save(model, folder, kind, **options):
    model.save_pretrained(folder, **options, **SHARDS if "shards" in kind else {})


def which(opened, *models):
    """The place among `models` of the one with its outputs and its generation settings."""
    output, end = first_output(opened), opened.generation_config.eos_token_id
    for number, model in enumerate(models):
        expected = first_output(model)
        if output.shape == expected.shape and torch.allclose(output, expected, atol=1e-5, rtol=0):
            assert end == model.generation_config.eos_token_id
            return number
    raise AssertionError("it is none of the models")


def assert_is_tidy(folder, others=()):
    """It has the model's files, and no link, hidden folder or stray shard."""
    index = folder / "model.safetensors.index.json"
    weights = {"model.safetensors"}
    if index.exists():
        weights = {index.name, *json.loads(index.read_bytes())["weight_map"].values()}
    assert set(os.listdir(folder)) == {"config.json", "generation_config.json", *weights, *others}
    assert not any(path.is_symlink() for path in folder.iterdir())


def ready_to_read(folders):
    """Windows has no links to switch through, so a kill may leave a save to be completed."""
    if ON_WINDOWS:
        for folder in folders:
            complete_interrupted_save(folder)
    return distinct(folders)


def refuse(*args, **kwargs):
    raise PermissionError("this file system has no such links")


@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        ("int8 shards", "int8 shards", OTHER),
        ("int8 shards", "int8 shards", {}),
        ("int8 shards", "int8", {}),
        ("int8", "int8 shards", {}),
        ("int8", "int4", OTHER),
        ("float", "int8 shards", OTHER),
        ("int8 shards", "float", OTHER),
        ("version 1", "int8 shards", OTHER),
    ],
)
def test_after_a_kill_at_any_step_the_earlier_or_the_newer_model_opens(
    build, tmp_path, first, second, changes
):
    folder, newer, opening = tmp_path / "model", build(second, **changes), load
    if first == "version 1":
        shutil.copytree(ROOT / "tests/stored/bcdf629/llama", folder)
        earlier, opening = load_model(folder), load_model
    else:
        save(earlier := build(first), folder, first)
    left = ready_to_read(left_by_kills(lambda: save(newer, folder, second), folder, tmp_path))
    if first == "version 1":  # its vocabulary is too small for `first_output`
        found = [int(opening(each).config.vocab_size == newer.config.vocab_size) for each in left]
    else:
        found = [which(opening(each), earlier, newer) for each in left]
    assert found == sorted(found) and set(found) == {0, 1}
    assert_is_tidy(folder)


def test_the_next_save_clears_up_after_a_kill_at_any_step(build, tmp_path):
    folder, newer, last = tmp_path / "model", build("int8", **OTHER), build("int4")
    save(build("int8"), folder, "shards")
    for left in left_by_kills(lambda: save(newer, folder, "shards"), folder, tmp_path):
        last.save_pretrained(left)
        assert_is_tidy(left)
    assert which(load(left), last) == 0


@pytest.mark.parametrize("missing", [(), ("link",), ("link", "symlink")], ids=str)
def test_ctrl_c_at_any_step(build, tmp_path, monkeypatch, missing):
    earlier, newer = build("int8"), build("int8", **OTHER)
    save(earlier, original := tmp_path / "original", "shards")
    for name in missing:
        monkeypatch.setattr(os, name, refuse)
    left = []
    for step in itertools.count():
        left.append(shutil.copytree(original, tmp_path / str(step)))
        if not interrupt_at(step, lambda: save(newer, left[-1], "shards")):
            break
    assert {which(load_model(each), earlier, newer) for each in distinct(left)} == {0, 1}


def test_a_kill_on_a_file_system_without_links(build, tmp_path, monkeypatch):
    folder, earlier, newer = tmp_path / "model", build("int8"), build("int4", **OTHER)
    save(earlier, folder, "shards")
    monkeypatch.setattr(os, "symlink", refuse)
    refusals = 0
    for left in distinct(left_by_kills(lambda: save(newer, folder, "one"), folder, tmp_path)):
        try:
            which(load(left), earlier, newer)
        except OSError as error:
            refusals += 1
            assert "config.json" in str(error)
            assert which(load_model(left), newer) == which(load(left), newer) == 0
            assert_is_tidy(left)
    assert refusals


def test_a_file_system_on_which_no_link_to_a_folder_replaces_another(build, tmp_path, monkeypatch):
    build("float").save_pretrained(tmp_path)
    stock = os.replace

    def replace(source, target):
        return refuse() if Path(target).name == "current" else stock(source, target)

    monkeypatch.setattr(os, "replace", replace)
    (model := build("int8", **OTHER)).save_pretrained(tmp_path)
    assert which(load(tmp_path), model) == 0
    assert_is_tidy(tmp_path)


REPLACEMENTS = [
    ("int8", "int8", {}),
    ("int8", "int4", OTHER),
    ("int8", "int8 shards", {}),
    ("int8 shards", "int8", {}),
    ("int8 shards", "int8 shards", OTHER),
]


@pytest.mark.parametrize(("first", "second", "changes"), REPLACEMENTS)
def test_a_file_that_is_open_is_named_and_nothing_changes(build, tmp_path, first, second, changes):
    save(build(first), tmp_path, first)
    newer, before = build(second, **changes), contents(tmp_path)
    for name in before:
        if changes or "config" not in name:
            with in_use(tmp_path / name), pytest.raises(OSError, match=f"{name}.*open or mapped"):
                save(newer, tmp_path, second)
            assert contents(tmp_path) == before and set(os.listdir(tmp_path)) == before.keys()


@pytest.mark.parametrize(("first", "second", "changes"), REPLACEMENTS[:3])
def test_weights_that_are_open_on_a_share_stay_the_model(build, tmp_path, first, second, changes):
    save(build(first), tmp_path, first)
    before, weights = contents(tmp_path), tmp_path / "model.safetensors"
    (config := tmp_path / "config.json").chmod(0o600)
    mode = config.stat().st_mode
    with in_use(weights, "on a share"), pytest.raises(OSError, match=r"model\.safetensors.*in use"):
        save(build(second, **changes), tmp_path, second)
    assert contents(tmp_path) == before and set(os.listdir(tmp_path)) == before.keys()
    assert config.stat().st_mode == mode


def test_a_save_that_is_refused_halfway_says_how_to_complete_it(build, tmp_path):
    build("int8").save_pretrained(tmp_path)
    newer = build("int4", **OTHER)
    with in_use(tmp_path / "generation_config.json", "on a share"):
        for action in (newer.save_pretrained, load_model):
            with pytest.raises(OSError, match=r"generation_config.*load_model of .* completes"):
                action(tmp_path)
    assert which(load_model(tmp_path), newer) == 0
    assert_is_tidy(tmp_path)


def test_an_old_shard_that_cannot_go_is_left_to_the_next_save(build, tmp_path):
    save(build("int8"), tmp_path, "shards")
    with in_use(min(tmp_path.glob("*.safetensors")), "on a share"):
        save(newer := build("int8"), tmp_path, "shards")
        assert which(load(tmp_path), newer) == 0
    newer.save_pretrained(tmp_path)
    assert_is_tidy(tmp_path)


@pytest.mark.parametrize(("first", "second", "changes"), REPLACEMENTS[:4])
def test_mapped_weights_are_replaced_with_a_kill_at_any_step(
    build, tmp_path, first, second, changes
):
    folder, newer = tmp_path / "model", build(second, **changes)
    save(earlier := build(first), folder, first)
    with in_use(min(folder.glob("*.safetensors")), "mapped"):
        left = left_by_kills(lambda: save(newer, folder, second), folder, tmp_path)
        assert which(load(folder), newer) == 0
    found = [which(load_model(each), earlier, newer) for each in distinct(left)]
    assert found == sorted(found) and set(found) == {0, 1}
    save(newer, folder, second)
    assert_is_tidy(folder)


def test_a_save_beside_tensors_that_safetensors_has_mapped(build, tmp_path):
    build("int8").save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as reader:
        mapped = reader.get_tensor("model.embed_tokens.weight")
        expected = mapped.clone()
        (newer := build("int8")).save_pretrained(tmp_path)
        assert mapped.equal(expected) and which(load(tmp_path), newer) == 0


def test_a_model_is_saved_again_while_its_shards_are_open(build, tmp_path):
    model = build("int8")
    for _ in range(2):  # the second save's names are those of any later one
        save(model, tmp_path, "shards")
    first, second = sorted(tmp_path.glob("*.safetensors"))
    with in_use(first), in_use(second):
        save(model, tmp_path, "shards")
    assert which(load(tmp_path), model) == 0
    assert_is_tidy(tmp_path)


@pytest.mark.parametrize(
    ("kind", "opening"),
    [("int8", load), *((kind, load_model) for kind in ("int8", "version 1", "GGUF"))],
)
def test_a_loaded_model_holds_none_of_its_files(build, tmp_path, opening, kind):
    """Not even until the garbage collector runs, or Windows would refuse to delete them."""
    folder = tmp_path / "mön modèle 模型"
    if kind == "int8":
        build(kind).save_pretrained(folder)
    elif kind == "version 1":
        shutil.copytree(ROOT / "tests/stored/bcdf629/llama", folder)
    else:
        folder.mkdir()
        shutil.copy(ROOT / "tests/quantization/formats/foreign/llama-Q4_0.gguf", folder)
    gc.disable()
    try:
        model = opening(folder)
        if sys.platform == "linux":
            assert not [m for m in psutil.Process().memory_maps() if folder.name in m.path]
        shutil.rmtree(folder)
    finally:
        gc.enable()
    model.save_pretrained(folder)
    ids = torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(load_model(folder)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(("variant", "spelling"), [(None, "Model"), ("fp16", "model.FP16")])
def test_weights_under_another_spelling_are_replaced(build, tmp_path, variant, spelling):
    build("int8").save_pretrained(tmp_path, variant=variant)
    (path,) = tmp_path.glob("*.safetensors")
    path.rename(path.with_stem(spelling))
    if not path.exists():
        pytest.skip("this file system tells upper case from lower")
    save(model := build("int8", **OTHER), tmp_path, "shards", variant=variant)
    assert not path.exists() and which(load(tmp_path, variant=variant), model) == 0


@pytest.mark.parametrize("damage", ["written", "removed", "shards", "cut short"])
def test_a_damaged_record_of_an_interrupted_save_changes_nothing(
    build, tmp_path, monkeypatch, damage
):
    folder, newer = tmp_path / "model", build("int8", **OTHER)
    build("int8").save_pretrained(folder)
    monkeypatch.setattr(os, "symlink", refuse)
    copies = left_by_kills(lambda: newer.save_pretrained(folder), folder, tmp_path)
    left = next(each for each in copies if "interrupted" in (each / "config.json").read_text())
    (mine := tmp_path / "mine.txt").write_text("mine")
    (path,) = left.glob(".*/plan.json")
    plan = json.dumps({**json.loads(path.read_bytes()), damage: ["../mine.txt"]})
    path.write_text(plan[:20] if damage == "cut short" else plan)
    before = contents(left)
    for action in (load_model, newer.save_pretrained):
        with pytest.raises(ValueError, match="cannot clear up after the interrupted save"):
            action(left)
    assert mine.read_text() == "mine" and contents(left) == before


def test_an_index_that_cannot_be_read_for_a_moment_keeps_its_shards(build, tmp_path, monkeypatch):
    save(build("int8"), tmp_path, "shards")
    index, stock = tmp_path / "model.safetensors.index.json", Path.read_bytes
    before = index.read_bytes()

    def read_bytes(path):
        if path == index and stock(path) != before:
            raise OSError(errno.EIO, "the server did not answer")
        return stock(path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="did not answer"):
        patch.setattr(Path, "read_bytes", read_bytes)
        save(newer := build("int8"), tmp_path, "shards")
    assert which(load(tmp_path), newer) == 0


def during_the_load(monkeypatch, moment, action):
    """Runs `action` once: when transformers has read the configuration, or opens its n-th file."""
    name = "_get_resolved_checkpoint_files" if moment == "config" else "safe_open"
    stock, calls = getattr(transformers.modeling_utils, name), itertools.count()

    def late(*args, **kwargs):
        if next(calls) == (0 if moment == "config" else moment):
            action()
        return stock(*args, **kwargs)

    monkeypatch.setattr(transformers.modeling_utils, name, late)


@pytest.mark.parametrize("opening", [load, load_model])
@pytest.mark.parametrize(
    ("first", "second", "moment", "changes"),
    [
        ("int8 shards", "int8 shards", 1, {}),
        ("int8 shards", "int8 shards", "config", OTHER),
        ("int8", "int8", 0, OTHER),
        ("int8", "float", "config", OTHER),
    ],
)
def test_a_load_that_a_save_overtakes_is_refused(
    build, tmp_path, monkeypatch, opening, first, second, moment, changes
):
    save(build(first), tmp_path, first)
    newer = build(second, **changes)
    during_the_load(monkeypatch, moment, lambda: save(newer, tmp_path, second))
    with pytest.raises((ValueError, FileNotFoundError), match=r"load it again|No such file"):
        opening(tmp_path)
    assert which(opening(tmp_path), newer) == 0


def test_a_float_load_that_a_save_overtakes_is_refused(build, tmp_path, monkeypatch):
    build("float").save_pretrained(tmp_path)
    newer = build("int8", **OTHER)
    during_the_load(monkeypatch, "config", lambda: newer.save_pretrained(tmp_path))
    with pytest.raises(ValueError, match="load it again"):
        load_model(tmp_path)


def test_no_shard_takes_the_name_of_an_earlier_saves(build, tmp_path):
    """So a reader that knows nothing of opdeck cannot mix them either."""
    names = []
    for _ in range(4):
        save(build("int8"), tmp_path, "shards")
        names += [path.name for path in tmp_path.glob("*.safetensors")]
    assert len(set(names)) == len(names) >= 8
    assert any(name.startswith("model-00001-of-") for name in names)


def test_files_that_were_copied_from_another_save_are_refused(build, tmp_path):
    for name, changes in (("a", {}), ("b", {}), ("c", OTHER)):
        save(build("int8", **changes), tmp_path / name, "shards")
    shutil.copy(min((tmp_path / "a").glob("*.safetensors")), tmp_path / "b")
    shutil.copy(tmp_path / "a/config.json", tmp_path / "c")
    for name, opening in itertools.product("bc", (load, load_model)):
        with pytest.raises(ValueError, match="come from two different saves"):
            opening(tmp_path / name)


def test_a_shard_or_a_configuration_that_was_edited_still_loads(build, tmp_path):
    save(model := build("int8"), tmp_path, "shards")
    shard = min(tmp_path.glob("*.safetensors"))
    save_file({key: tensor.clone() for key, tensor in load_file(shard).items()}, shard)
    AutoConfig.from_pretrained(tmp_path, max_position_embeddings=999).save_pretrained(tmp_path)
    opened = load(tmp_path)
    assert which(opened, model) == 0 and opened.config.max_position_embeddings == 999


def test_the_configuration_of_an_earlier_save_may_be_put_back(build, tmp_path):
    (model := build("int8")).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    (model := load(tmp_path)).config.use_cache = False  # as `Trainer` sets it
    model.save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    assert which(load(tmp_path), model) == 0


def test_another_folders_configuration_may_be_passed(build, tmp_path):
    (model := build("int8")).save_pretrained(tmp_path / "model")
    build("int8", max_position_embeddings=999).save_pretrained(tmp_path / "other")
    config = AutoConfig.from_pretrained(tmp_path / "other")
    assert which(load(tmp_path / "model", config=config), model) == 0


def test_a_second_save_waits_for_the_first(build, tmp_path):
    first, second, steps = build("int8"), build("int4", **OTHER), itertools.count()
    save(build("float"), tmp_path, "shards")
    with ThreadPoolExecutor(1) as pool:
        started = []

        def start_the_second():
            if list(tmp_path.glob(".*/plan.json")) and next(steps) == 1:
                started.append(pool.submit(save, second, tmp_path, "shards"))
                assert not wait(started, 0.5).done

        with before_each_step(start_the_second):
            save(first, tmp_path, "shards")
        started[0].result()
    assert which(load(tmp_path), second) == 0
    assert_is_tidy(tmp_path)


def test_a_save_keeps_files_that_are_not_the_earlier_models(build, tmp_path):
    save(build("float"), tmp_path, "shards")
    names = ["model-00001-of-00099.safetensors", "model-2024-of-3.safetensors", "pytorch_model.bin"]
    for name in names:
        (tmp_path / name).write_text(name)
    for kind in ("int8 shards", "float shards", "int8"):
        save(build(kind), tmp_path, kind)
        assert_is_tidy(tmp_path, names)
    assert [(tmp_path / name).read_text() for name in names] == names


def test_a_save_of_no_tensors_replaces_no_model(build, tmp_path):
    (model := build("int8")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tensors"):
        build("float").save_pretrained(tmp_path, state_dict={})
    assert which(load(tmp_path), model) == 0


@needs_modes
def test_new_weights_are_as_private_as_the_old_and_labels_keep_their_order(build, tmp_path):
    save(model := build("int8", num_labels=12), tmp_path, "shards")
    for path in tmp_path.glob("*.safetensors"):
        path.chmod(0o600)
    for kind in ("shards", "one"):
        save(model, tmp_path, kind)
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.safetensors")} == {0o600}
    assert list(AutoConfig.from_pretrained(tmp_path).id2label) == list(range(12))


def test_an_index_that_names_the_single_file(build, tmp_path):
    build("int8").save_pretrained(tmp_path)
    files = dict.fromkeys(load_file(tmp_path / "model.safetensors"), "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (model := build("int4")).save_pretrained(tmp_path)
    assert which(load(tmp_path), model) == 0


@pytest.mark.parametrize("variants", [(None, "b"), ("a", None), ("a", "b")], ids=str)
@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        ("int8", "float", {}),
        ("float shards", "int8", {}),
        ("int8 shards", "int4", {}),
        ("int8", "int8", OTHER),
    ],
)
def test_a_variant_that_needs_another_configuration_is_refused(
    build, tmp_path, variants, first, second, changes
):
    save(build(first), tmp_path, first, variant=variants[0])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"also holds model.*differs in"):
        save(build(second, **changes), tmp_path, second, variant=variants[1])
    assert contents(tmp_path) == before and set(os.listdir(tmp_path)) == before.keys()


@pytest.mark.parametrize(
    ("name", "variant"), [("pytorch_model.bin", "b"), ("pytorch_model.a.bin", None)]
)
def test_a_pickled_variant_keeps_its_configuration(build, tmp_path, name, variant):
    (model := build("float")).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"also holds {name}"):
        build("int8", **OTHER).save_pretrained(tmp_path, variant=variant)
    assert contents(tmp_path) == before


def test_a_variant_leaves_the_generation_settings_and_a_version_1_file(build, tmp_path):
    (model := build("int8")).save_pretrained(tmp_path / "new")
    model.generation_config.eos_token_id = 7
    shutil.copytree(ROOT / "tests/stored/bcdf629/llama", tmp_path / "old")
    for folder in (tmp_path / "new", tmp_path / "old"):
        before = contents(folder)
        with pytest.raises(ValueError, match="also holds"):
            model.save_pretrained(folder, variant="b")
        assert contents(folder) == before


def test_variants_of_one_model_replace_only_themselves(build, tmp_path):
    models = {}
    for kind, variant in itertools.product(("shards", "shards", "one"), (None, "b")):
        models[variant] = build("int8")
        save(models[variant], tmp_path, kind, variant=variant)
        for each, model in models.items():
            assert which(load(tmp_path, variant=each), model) == 0
    assert_is_tidy(tmp_path, ["model.b.safetensors"])


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(ROOT / "tests/quantization/formats/foreign/llama-Q4_0.gguf")


def test_quantize_keeps_the_tokenizer_that_only_the_target_has(build, tmp_path, tokenizer):
    build("float").save_pretrained(source := tmp_path / "source")
    tokenizer.save_pretrained(target := tmp_path / "target")
    for name in ("preprocessor_config.json", "modules.json", "chat_template.jinja"):
        (target / name).write_text("[]")
    before = contents(target)
    assert main(["quantize", str(source), str(target)]) == 0
    assert contents(target).items() > before.items()


def test_quantize_into_a_folder_of_links(build, tmp_path, tokenizer):
    """A snapshot in the hub's cache is one."""
    source, blobs, target = (tmp_path / name for name in ("source", "blobs", "target"))
    save(build("float"), source, "shards")
    tokenizer.save_pretrained(source)
    shutil.copytree(source, blobs)
    (blobs / "added_tokens.json").write_text("{}")
    shutil.copytree(blobs, target, copy_function=symlink_or_skip)
    before = contents(blobs)
    assert main(["quantize", str(source), str(target)]) == 0
    assert contents(blobs) == before and (target / "added_tokens.json").exists()

    (source / "modules.json").write_text(json.dumps([{"path": "1_Pooling"}]))
    shutil.copytree(blobs, source / "1_Pooling")
    (source / "1_Pooling/config.json").write_text("{}")
    symlink_or_skip(blobs, target / "1_Pooling")
    assert main(["quantize", str(source), str(target)]) != 0
    assert contents(blobs) == before and not (target / "modules.json").exists()


def test_quantize_neither_mixes_two_tokenizers_nor_loses_a_file(build, tmp_path, tokenizer):
    source, target = tmp_path / "source", tmp_path / "target"
    build("float").save_pretrained(source)
    (plain := copy.deepcopy(tokenizer)).chat_template = None
    plain.save_pretrained(source)
    assert main(["quantize", str(source), str(target)]) == 0
    (target / "chat_template.jinja").write_text("mine")
    assert main(["quantize", str(source), str(target)]) == 0
    assert AutoTokenizer.from_pretrained(target).chat_template == "mine"

    build("float").save_pretrained(source)
    plain.add_tokens(["<new>"])
    plain.save_pretrained(source)
    before = contents(target)
    left = left_by_kills(lambda: main(["quantize", str(source), str(target)]), target, tmp_path)
    assert [contents(each) for each in ready_to_read(left)] == [before, contents(target)]
    opened = AutoTokenizer.from_pretrained(target)
    assert opened.chat_template is None and len(opened) == len(plain)
    assert (target / "chat_template.jinja.replaced").read_text() == "mine"


def test_quantize_copies_all_of_a_hub_models_companions(build, tmp_path, tokenizer, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--model", "0" * 40
    build("float").save_pretrained(snapshot := repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = {
        "default": "plain",
        "tool_use": "tools",
    }
    tokenizer.save_pretrained(snapshot)
    others = {"source.spm", "target.spm", "tekken.json", "video_preprocessor_config.json"}
    for name in others:
        (snapshot / name).write_text("{}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    assert main(["quantize", "owner/model", str(target := tmp_path / "target")]) == 0
    assert AutoTokenizer.from_pretrained(target).chat_template == tokenizer.chat_template
    assert {path.name for path in target.iterdir()} > others
