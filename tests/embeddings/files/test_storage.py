"""State dicts, files and mapped tables."""

import errno
import mmap
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from file_steps import ON_WINDOWS
from safetensors.torch import load_file, save_file
from support import run_python
from torch import nn, tensor

from opdeck.embeddings.files import safetensors_file, state_dict
from opdeck.embeddings.serving import sources
from opdeck.nn import TableBatchedEmbedding
from opdeck.ops import quantize_embedding_rows

FIXTURE = Path(__file__).parent / "tables-v1.safetensors"
TABLES = [(3, 3, 2), (3, 3, 4), (3, 3, 8), (3, 3, 16), (3, 3, 32)]
OPTIONS = {
    "pooling": "mean",
    "feature_table_map": [0, 1, 2, 3, 4, 0],
    "index_remapping": [tensor([2, -1, 0, 1]), None, None, None, None],
    "output_dtype": torch.float16,
}


def module_with(seed, tables=TABLES, **changes):
    return TableBatchedEmbedding(tables, **{**OPTIONS, **changes}).fill_random(seed)


def assert_same(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def fixture_module():
    # Row r of table t has the scale 0.5 and the bias 10 * t + r, so it is held exactly.
    steps = [tensor([0.0, 1, 2**bits - 1 if bits <= 8 else 3]) / 2 for _, _, bits in TABLES]
    tables = [step + 10 * t + torch.arange(3)[:, None] for t, step in enumerate(steps)]
    return TableBatchedEmbedding.from_float(tables, [t[2] for t in TABLES], **OPTIONS)


@pytest.mark.parametrize("mapped", [False, True])
def test_version_1_still_loads(mapped):
    module = TableBatchedEmbedding.load(FIXTURE, mmap=mapped, verify=True)
    output = module(tensor([0, 0, 1, 2, 0, 2, 1, 3]), tensor([0, 1, 2, 3, 4, 6, 8]))
    assert output.dtype == torch.float16
    assert output.view(6, 3).tolist() == [
        [2, 2.5, 3.5],
        [10, 10.5, 17.5],
        [21, 21.5, 148.5],
        [32, 32.5, 33.5],
        [41, 41.5, 42.5],
        [0.5, 0.75, 1.25],
    ]


def test_version_1_is_what_is_written(tmp_path):
    fixture_module().save(tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == FIXTURE.read_bytes()


def test_round_trip_through_safetensors_inside_a_model(tmp_path):
    source, target = (nn.Sequential(module_with(seed), nn.Linear(18, 2)) for seed in (0, 1))
    save_file(source.state_dict(), tmp_path / "model")
    target.load_state_dict(load_file(tmp_path / "model"))
    assert_same(target, source)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("remapping", [None, OPTIONS["index_remapping"]])
def test_files_are_safetensors_both_ways(tmp_path, mapped, remapping):
    source, target = (module_with(seed, index_remapping=remapping) for seed in (0, 1))
    source.save(tmp_path / "ours")
    target.load_state_dict(load_file(tmp_path / "ours"))
    assert_same(target, source)
    save_file(source.state_dict(), tmp_path / "theirs", {"format": "pt"})
    assert_same(TableBatchedEmbedding.load(tmp_path / "theirs", mmap=mapped), source)


def _flipped(value):
    changed = value.clone()
    changed.view(-1)[len(changed) // 2] ^= 1
    return changed


@pytest.mark.parametrize("name", state_dict.ENTRIES)
@pytest.mark.parametrize(
    "damage", [_flipped, lambda t: t[:-1], torch.Tensor.float, torch.Tensor.tolist, None]
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_damaged_state_is_refused_with_the_module_unchanged(name, damage, strict):
    module = module_with(0)
    state = module_with(1, index_remapping=[tensor([0, 1, 1, 2]), *[None] * 4]).state_dict()
    value = state.pop(name)
    if damage:
        state[name] = damage(value)
    with pytest.raises(RuntimeError, match="cannot load the embedding state"):
        module.load_state_dict(state, strict=strict)
    assert_same(module, module_with(0))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (module_with(1, [*TABLES[:4], (3, 6, 16)]).state_dict(), "table 4.*width=6.*width=3"),
        (module_with(1, feature_table_map=[0]).state_dict(), "feature_table_map"),
        (module_with(1, pooling="sum").state_dict(), "pooling: it has sum"),
        (module_with(1, index_remapping=None).state_dict(), "table 0's remapping"),
        ({**module_with(1).state_dict(), "version": tensor([2])}, "version 2.*reads only 1"),
        ({**module_with(1).state_dict(), "extra": tensor([2])}, "unknown entries"),
        ({}, "Missing key"),
    ],
)
def test_a_mismatched_state_is_refused_with_the_module_unchanged(state, message):
    module = module_with(0)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state)
    assert_same(module, module_with(0))


def test_a_state_without_the_module_is_only_missing_when_not_strict():
    report = nn.Sequential(module_with(0)).load_state_dict({}, strict=False)
    assert report.missing_keys == [f"0.{name}" for name in state_dict.ENTRIES]


@pytest.mark.parametrize("mapped", [False, True])
def test_no_damage_to_a_file_goes_unnoticed(tmp_path, mapped):
    whole, path = FIXTURE.read_bytes(), tmp_path / "damaged"
    versions = [whole[:size] for size in range(0, len(whole), 37)] + [whole + b"\0"]
    versions += [
        whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in range(0, len(whole), 3)
    ]
    for content in versions:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cannot load"):
            TableBatchedEmbedding.load(path, mmap=mapped, verify=True)


@pytest.mark.skipif(ON_WINDOWS, reason="Windows replaces no file that is mapped")
def test_saving_replaces_a_mapped_file(tmp_path):
    path = tmp_path / "tables"
    module_with(0).save(path)
    path.chmod(0o640)
    mapped = TableBatchedEmbedding.load(path, mmap=True)
    module_with(1).save(path)
    assert_same(mapped, module_with(0))
    mapped.save(path)  # over the very path that it came from
    assert path.stat().st_mode & 0o777 == 0o640
    assert_same(TableBatchedEmbedding.load(path), module_with(0))


@pytest.mark.skipif(not ON_WINDOWS, reason="other systems replace a file that is mapped")
def test_a_mapped_file_is_kept_until_its_module_is_gone(tmp_path):
    module_with(0).save(path := tmp_path / "tables")
    mapped = TableBatchedEmbedding.load(path, mmap=True)
    with pytest.raises(PermissionError, match=r"tables.*open or mapped"):
        module_with(1).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(mapped, module_with(0))
    del mapped
    module_with(1).save(path)
    assert_same(TableBatchedEmbedding.load(path), module_with(1))


def test_a_mapping_beyond_the_systems_limit_is_named(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(0, "", None, 1455) if ON_WINDOWS else OSError(errno.ENOMEM, "")

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(OSError, match=r"cannot map .*tables-v1.*enlarge the paging file"):
        TableBatchedEmbedding.load(FIXTURE, mmap=True)


def test_a_save_that_fails_keeps_the_earlier_file(tmp_path, monkeypatch):
    module_with(0).save(path := tmp_path / "tables")

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        module_with(2).save(path)
    with pytest.raises(ValueError, match="row 0"):
        TableBatchedEmbedding.from_float([torch.full((1, 1), torch.nan)], path=path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(TableBatchedEmbedding.load(path), module_with(0))


@pytest.mark.parametrize("piece", [1, 20, 1000])
def test_quantizing_straight_into_a_file(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(sources, "_BYTES_AT_A_TIME", piece)
    tables = [torch.randn(rows, width) for rows, width, _ in TABLES]
    bits = [table[2] for table in TABLES]
    mapped = TableBatchedEmbedding.from_float(tables, bits, **OPTIONS, path=tmp_path / "direct")
    plain = TableBatchedEmbedding.from_float(tables, bits, **OPTIONS)
    plain.save(tmp_path / "saved")
    assert_same(mapped, plain)
    assert mapped.weights.data_ptr() % 128 == 0
    mapped.fill_random()  # it stays in this process
    assert (tmp_path / "direct").read_bytes() == (tmp_path / "saved").read_bytes()

    rows = [plain.quantized_rows(number) for number in range(len(TABLES))]
    rows[2] = rows[2][:, 4:], rows[2][:, :4]
    copied = tmp_path / "copied"
    TableBatchedEmbedding.from_quantized(rows, bits, 3, **OPTIONS, path=copied, device=None)
    assert (tmp_path / "copied").read_bytes() == (tmp_path / "saved").read_bytes()
    tables[1][2, 0] = torch.nan
    with pytest.raises(ValueError, match=r"table 1.*row 2"):
        TableBatchedEmbedding.from_float(tables, bits, path=tmp_path / "bad")
    assert sorted(os.listdir(tmp_path)) == ["copied", "direct", "saved"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are shared")
def test_processes_share_mapped_tables(tmp_path):
    path = tmp_path / "tables"
    TableBatchedEmbedding([(100_000, 124, 8)]).fill_random().save(path)
    module = TableBatchedEmbedding.load(path, mmap=True, verify=True)
    code = """
        import sys, psutil, torch
        from opdeck.nn import TableBatchedEmbedding

        module = TableBatchedEmbedding.load(sys.argv[1], mmap=True)
        output = module(torch.arange(100_000), torch.tensor([0, 100_000]))
        (mapping,) = [m for m in psutil.Process().memory_maps() if m.path == sys.argv[1]]
        print(mapping.shared_clean + mapping.shared_dirty, mapping.anonymous, float(output[0, 0]))
    """
    shared, copied, value = map(float, run_python(code, path.resolve()).stdout.split())
    assert shared >= 100_000 * 128 and copied == 0
    assert value == module(torch.arange(100_000), tensor([0, 100_000]))[0, 0]


@pytest.mark.skipif(ON_WINDOWS, reason="Windows maps no more than memory and its paging file")
def test_a_sparse_table_larger_than_memory_and_than_32_bits(kernel, tmp_path):
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    rows = max(2**32, memory // 8) + 5
    outline = TableBatchedEmbedding([(rows, 8, 8), (2, 8, 8)], device="meta")
    header = safetensors_file.header_of(state := outline.state_dict())
    places = [0, 2**31 // 12 + 1, 2**32 // 12 + 1, 2**31, 2**32, rows - 1]
    values = torch.arange(1.0, 8)[:, None].expand(7, 8)
    with (tmp_path / "sparse").open("w+b") as file:
        safetensors_file.write(file, state, skip="weights")
        file.truncate(size := len(header) + sum(entry.nbytes for entry in state.values()))
        starts = [12 * row for row in places] + [outline._starts[1] + 12]
        for start, row in zip(starts, quantize_embedding_rows(values), strict=True):
            file.seek(size - outline.weights.nbytes + start)
            file.write(bytes(row.tolist()))
    module = TableBatchedEmbedding.load(tmp_path / "sparse", mmap=True)
    (tmp_path / "sparse").unlink()
    assert module.weights.nbytes > memory
    output = module(tensor([*places, 1]), tensor([*range(7), *[7] * 6]))
    assert torch.equal(output[:, :8], values[:6])
    assert torch.equal(output[0, 8:], values[6])
    with pytest.raises(RuntimeError, match=f"index {rows} at position 0"):
        module(tensor([rows]), tensor([0, 1, 1]))
