"""Block types, mapped files, split files and progress."""

import copy
import io
import re
import shutil
import sys
from pathlib import Path

import gguf
import gguf_files
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from gguf_files import FOREIGN
from support import native_only, operators

from opdeck import load_model, load_tokenizer
from opdeck.backends.cpu.usage import resident_and_peak
from opdeck.integrations.transformers.running.console import progress_on_a_terminal
from opdeck.integrations.transformers.sources import gguf as source
from opdeck.quantization.formats.gguf import reading
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.huge_pages import HugePages

uses_native_kernels = native_only("repack")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory")

# The bits that a weight takes in memory.
BITS = {
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 5.5,
    "Q5_1": 6,
    "Q8_0": 8.5,
    "IQ4_NL": 4.5,
    "MXFP4": 4.25,
    "Q2_K": 5.125,
    "Q3_K": 4.5625,
    "Q4_K": 4.625,
    "Q5_K": 5.625,
    "Q6_K": 6.5625,
    "IQ4_XS": 4.3125,
    "IQ1_S": 6,
    "IQ1_M": 7,
    "IQ2_XXS": 9,
    "IQ2_XS": 10,
    "IQ2_S": 10,
    "IQ3_XXS": 7,
    "IQ3_S": 6,
    "TQ1_0": 4.0625,
    "TQ2_0": 4.0625,
    "NVFP4": 5,
}
MODEL = FOREIGN / "llama-Q4_K_M.gguf"
PARTS = [f"llama-Q4_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def dequantized(blocks, kind):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks, Kind[kind]))


def random_blocks(kind, *shape, seed=0):
    """Any bytes at all whose values are finite, and a block of zeros."""
    columns, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    count = np.prod(shape) // columns
    blocks = np.random.default_rng(seed).integers(0, 256, (2 * count + 9, size), np.uint8)
    blocks[1] = 0
    blocks = blocks[dequantized(blocks, kind).isfinite().all(1).numpy()]
    return blocks[:count].reshape(*shape[:-1], -1)


def file_with(folder, kind, **tensors):
    tensors = {name: (blocks, Kind[kind]) for name, blocks in tensors.items()}
    path = gguf_files.write(folder / "a.gguf", {"general.architecture": "llama"}, tensors)
    return GgufFile(path, [])


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 1)
    monkeypatch.setattr(reading, "_WIDENED_BYTES", 1)


@pytest.mark.parametrize("kind", BITS)
def test_a_block_type_has_the_values_of_ggufs_dequantizer(tmp_path, kind, small_pieces):
    stack, matrix = random_blocks(kind, 2, 21, 512), random_blocks(kind, 48, 1280, seed=1)
    file = file_with(tmp_path, kind, stack=stack, matrix=matrix)
    assert torch.equal(file.read("stack").dequantize(), dequantized(stack, kind))
    order = torch.randperm(48)
    weight = file.read("matrix", order)
    assert torch.equal(weight.dequantize(), dequantized(matrix, kind)[order])
    assert 8 * weight.nbytes / weight.numel() == BITS[kind]
    is_native = "repack_blocks" in operators(lambda: file.read("matrix"))
    assert is_native == (kind.startswith(("Q", "IQ4", "MX")))


def test_every_other_block_type_is_refused_and_is_one_that_gguf_cannot_read(tmp_path):
    for kind, (columns, size) in gguf.GGML_QUANT_SIZES.items():
        if columns > 1 and kind.name not in BITS:
            blocks = np.zeros((2, size), np.uint8)
            with pytest.raises(NotImplementedError):
                gguf.dequantize(blocks, kind)
            with pytest.raises(ValueError, match=f"its tensor w has the type {kind.name}"):
                file_with(tmp_path, kind.name, w=blocks).read("w")


@pytest.mark.parametrize(
    ("kind", "at", "scale"),
    [
        *[("Q4_0", 0, np.inf), ("Q5_1", 2, np.nan), ("Q8_0", 0, -np.inf), ("Q2_K", 82, np.inf)],
        *[("Q4_K", 0, np.nan), ("Q4_K", 2, np.inf), ("Q6_K", 208, np.nan), ("IQ3_S", 0, np.inf)],
        ("MXFP4", 0, np.uint16(255).view(np.float16)),
    ],
)
def test_one_scale_that_is_not_finite_is_refused(tmp_path, kind, at, scale):
    blocks, (_, size) = random_blocks(kind, 35, 768), gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks[-1, -size:][at : at + 2] = np.array([scale], np.float16).view(np.uint8)
    with pytest.raises(ValueError, match="in its tensor w, a scale is a NaN or an infinity"):
        file_with(tmp_path, kind, w=blocks).read("w")


def test_experts_are_joined_as_they_are_read(tmp_path, small_pieces):
    gate, up = (random_blocks("Q4_K", 3, 32, 256, seed=seed) for seed in (0, 1))
    file = file_with(tmp_path, "Q4_K", gate=gate, up=up, odd=gate[:, :5].copy())
    expected = torch.cat([dequantized(gate, "Q4_K"), dequantized(up, "Q4_K")], 1)
    assert torch.equal(file.read_joined(["gate", "up"]).dequantize(), expected)
    assert file.read_joined(["odd", "odd"]) is None and file.read_joined(["gate", "odd"]) is None


def test_floats_are_read_in_pieces_and_in_any_order(tmp_path, small_pieces):
    values, order = torch.randn(40, 3, 7), torch.randperm(40)
    tensors = {"stack": values, "vector": values[:, 0, 0].contiguous()}
    path = gguf_files.write(tmp_path / "a.gguf", {"general.architecture": "llama"}, tensors)
    for name, expected in tensors.items():
        assert torch.equal(GgufFile(path, []).read(name, order), expected[order])


def has_same_weights(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_a_model_outlives_its_file(tmp_path):
    path = Path(shutil.copy(MODEL, tmp_path))
    model, opened = load_model(path), GgufFile(path, [])
    if sys.platform == "linux":
        assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert has_same_weights(model, load_model(MODEL))
    with pytest.raises(ValueError, match=r"Q4_K_M\.gguf has changed since its header was read"):
        opened.read("token_embd.weight")


@on_linux
def test_tensors_on_huge_pages_are_stored_and_freed_one_by_one():
    memory, size = HugePages(), 32 << 20
    first, second, third = (memory.empty(2, size // 2 + 1).fill_(n) for n in (1, 2, 3))
    assert second.untyped_storage().nbytes() == size + 2
    view, (before, _) = third[1], resident_and_peak()
    del second, third, memory
    assert 0.9 * size < before - resident_and_peak()[0] < 1.5 * size
    assert (first == 1).all() and (view == 3).all()
    assert copy.deepcopy(first).equal(first.share_memory_())


@pytest.fixture
def split(tmp_path):
    """From `llama-gguf-split --split-max-tensors 7 --no-tensor-first-split`."""
    return Path(shutil.copytree(FOREIGN / "split", tmp_path / "split"))


def test_a_split_file_opens_by_any_part_by_its_folder_and_from_the_hub(split, monkeypatch):
    whole = load_model(FOREIGN / "llama-Q4_0.gguf")
    for path in (split / PARTS[0], split / PARTS[2], split):
        assert has_same_weights(load_model(path), whole)
    vocabulary = load_tokenizer(FOREIGN / "llama-Q4_0.gguf").get_vocab()
    assert load_tokenizer(split / PARTS[1]).get_vocab() == vocabulary

    def download(model, name):
        assert model == "owner/model"
        (cache := split / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(split / cache.name, cache))

    monkeypatch.setattr(source, "find_file", download)
    assert has_same_weights(load_model(f"owner/model/Q4_0/{PARTS[1]}"), whole)
    shutil.copy(MODEL, split)
    with pytest.raises(ValueError, match=f"holds {PARTS[0]}, {MODEL.name}: name one"):
        load_model(split)


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), f"{PARTS[2]} is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), f"{PARTS[2]}, its tensor .* end"),
        (lambda path: shutil.copy(MODEL, path), f"{PARTS[2]}, the header is that of part 1 of 1"),
        (lambda path: shutil.copy(path.with_name(PARTS[1]), path), f"{PARTS[2]}, .* part 2 of 3"),
        (
            lambda path: edit(path, b"count\5\0\0\0\x0b", b"count\5\0\0\0\x63"),
            f"{PARTS[2]}, the model has 99 tensors",
        ),
        (lambda path: edit(path, b"ffn_up", b"attn_q"), f"{PARTS[1]} and {PARTS[2]} both have"),
    ],
)
def test_a_missing_or_foreign_part_is_refused_by_name(split, damage, message):
    damage(split / PARTS[2])
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_model(split / PARTS[0])


def test_a_part_that_was_renamed_is_refused(split):
    with pytest.raises(ValueError, match=re.escape("named as in model-00001-of-00003.gguf")):
        load_model((split / PARTS[0]).rename(split / "model.gguf"))


@pytest.mark.parametrize(
    ("is_terminal", "switch", "is_shown"),
    [(True, "on", True), (False, "on", False), (True, "off", False), (True, "command", True)],
)
def test_progress_is_shown_on_a_terminal(monkeypatch, request, is_terminal, switch, is_shown):
    switches, screen = transformers.logging, io.StringIO()
    was_on = switches.is_progress_bar_enabled()
    request.addfinalizer(switches.enable_progress_bar if was_on else switches.disable_progress_bar)
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(source, "_PROGRESS_DELAY", 0)
    (switches.enable_progress_bar if switch == "on" else switches.disable_progress_bar)()
    (progress_on_a_terminal()(load_model) if switch == "command" else load_model)(MODEL)
    assert (f"Reading {MODEL.name}" in screen.getvalue()) == is_shown


def test_progress_counts_every_byte(small_pieces):
    file, counts = GgufFile(MODEL, []), []
    with file.reporting_to(counts.append):
        for name in file.tensors:
            file.read(name)
    assert sum(counts) == sum(tensor.nbytes for tensor in file.tensors.values())
    assert len(counts) > len(file.tensors)
