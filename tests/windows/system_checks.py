"""What differs on Windows, apart from users' files and native code. Run it with Windows' Python."""

import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import opdeck
from opdeck.accelerator.windows_store import file_store
from opdeck.backends.cpu import CPUAccelerator
from opdeck.cli import main
from opdeck.op_builder.build import cache

MiB = 1 << 20


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The system's temporary folder, for one test."""
    (folder := tmp_path / "tëmp 1").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


class Compiler:
    """Its product is a real DLL, which Windows will neither replace nor delete once loaded."""

    def __init__(self, record=None, seconds=0.0):
        self.record, self.seconds, self.runs = record, seconds, 0

    def __call__(self, output):
        self.runs += 1
        time.sleep(self.seconds)
        output.write_bytes(Path(torch.__file__).with_name("lib").joinpath("uv.dll").read_bytes())
        return self.record


def build(folder, compiler, **options):
    return cache.build(folder, "cc", compiler, suffix=".dll", **options)


@pytest.fixture
def load():
    import _ctypes

    handles = []
    yield lambda library: handles.append(_ctypes.LoadLibrary(str(library)))
    for handle in handles:
        _ctypes.FreeLibrary(handle)


def test_a_loaded_library_that_is_built_again_stays_in_the_cache(tmp_path, temp, load):
    load(library := build(tmp_path / "op", Compiler(b"before")))
    with pytest.raises(PermissionError):
        library.unlink()
    edited = Compiler(b"after")
    for _ in range(2):
        assert build(tmp_path / "op", edited, accepts=lambda found: b"after" in found) == library
    assert edited.runs == 1 and not list(temp.iterdir())


def test_pruning_passes_over_a_loaded_library(tmp_path, monkeypatch, load):
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path))
    loaded, unused = (build(tmp_path / f"op-avx2-{digit * 24}", Compiler()) for digit in "01")
    load(loaded)
    for library in (loaded, unused):
        os.utime(library.parent, (1e9, 1e9))
    cache.prune("op")
    assert loaded.exists() and not unused.parent.exists()


def test_builders_wait_for_each_other(tmp_path):
    compiler = Compiler(seconds=0.2)
    threads = [threading.Thread(target=build, args=(tmp_path, compiler)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert compiler.runs == 1 and cache.find(tmp_path, suffix=".dll")


def test_a_later_build_clears_what_an_unwritable_cache_left(tmp_path, temp):
    (blocked := tmp_path / "a file").touch()
    private = build(blocked / "op", Compiler())
    assert private.is_relative_to(temp)
    build(tmp_path / "soon after", Compiler())
    assert private.exists()
    os.utime(private.parent, (1e9, 1e9))
    build(tmp_path / "days after", Compiler())
    assert not list(temp.iterdir())


def test_a_deep_cache_escapes_the_limit_on_paths(tmp_path, monkeypatch, load):
    deep = tmp_path / ("é" * 120) / ("è" * 120)
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(deep))
    assert str(cache.cache_root()) == rf"\\?\{deep}"
    load(library := build(cache.cache_root() / "op", Compiler()))
    assert cache.find(cache.cache_root() / "op", suffix=".dll") == library
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(cache.cache_root()))
    assert str(cache.cache_root()) == rf"\\?\{deep}"


def test_one_rank_needs_no_launcher_and_leaves_no_file(temp):
    opdeck.init_distributed()
    try:
        assert dist.get_world_size() == 1 and len(list(temp.glob("opdeck-*"))) == 1
        dist.all_reduce(x := torch.ones(3), group=dist.new_group())
        assert opdeck.ops.all_reduce_sum(x).tolist() == [1, 1, 1]
    finally:
        dist.destroy_process_group()
    gc.collect()
    assert not list(temp.glob("opdeck-*"))


@pytest.mark.parametrize("name", ["données 1", "данные"])
def test_ranks_meet_in_a_folder_of_any_name(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    first, second = (file_store((folder / "store").as_uri(), 2, None) for _ in range(2))
    first.set("key", "value")
    assert second.get("key") == b"value" and (folder / "store").exists()


def test_a_file_name_that_torch_cannot_open_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="choose an ASCII path for init_method"):
        opdeck.init_distributed(init_method=(tmp_path / "данные").as_uri())


def test_the_processor_and_its_memory():
    cpu, process = CPUAccelerator(), psutil.Process()
    assert cpu.device_model() == torch.cpu.get_capabilities()["cpu_name"]
    assert 0 < cpu.available_memory() <= cpu.total_memory() == psutil.virtual_memory().total
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        assert cpu.get_device_properties().multi_processor_count == 1
    finally:
        process.cpu_affinity(cores)


def test_the_peak_shows_freed_memory():
    cpu = CPUAccelerator()
    cpu.reset_peak_memory_stats()
    before = cpu.memory_allocated()
    torch.ones(128 * MiB, dtype=torch.uint8)
    assert cpu.memory_allocated() - before < 16 * MiB
    assert cpu.max_memory_allocated() - before > 112 * MiB


def test_a_piped_report_is_in_the_systems_code_page(tmp_path):
    folder = tmp_path / "cäche данные"
    command = [sys.executable, "-m", "opdeck", "report"]
    shown = subprocess.check_output(command, env={**os.environ, "OPDECK_CACHE_DIR": str(folder)})
    assert folder.name.encode("mbcs", "backslashreplace") in shown


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "opdeck", "--help"]
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=buffered)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_new_package_is_written_unless_a_device_has_its_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "op", "aux"]) == 1 and "for a device" in capsys.readouterr().err
    assert main(["new", "op", "my_op"]) == 0 and os.listdir() == ["my_op"]
    assert Path("my_op/src/opdeck_my_op/kernel.cpp").is_file()


def test_a_ported_file_keeps_its_accents_and_line_ends(tmp_path):
    script = tmp_path / "entraîné.py"
    script.write_bytes("import torch\r\n# Größe ≥ 1\r\ntorch.cuda.synchronize()\r\n".encode())
    assert main(["port", "--fix", str(tmp_path)]) == 0
    assert script.read_bytes().endswith(
        "# Größe ≥ 1\r\nget_accelerator().synchronize()\r\n".encode()
    )
