import json
import os
import re
import sys

import pytest
from support import ROOT, pip_install, run

from opdeck.cli.new import write_package

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
SUITE = (*PYTEST, "--pyargs", "opdeck.testing.conformance")

WRONG_BACKEND = """
import contextlib, torch, opdeck
from opdeck.backends.cpu import CPUAccelerator

class Wrong(CPUAccelerator):
    name = "wrong"
    technologies = ("reference",)
    kernels = {"rotary": {"rotate": lambda x, *tables: x.contiguous() * 0}}

    def manual_seed(self, seed): pass
    def replay_graph(self, graph): pass
    def stream(self, stream): return contextlib.nullcontext()
    def max_memory_allocated(self, device_index=None): return self.memory_allocated()
    def is_pinned(self, tensor): return True

    @property
    def HalfTensor(self): return torch.FloatTensor

opdeck.set_accelerator(Wrong())
"""

FLAWED_BACKEND = """
import opdeck
from opdeck.backends.cpu import CPUAccelerator
from opdeck.op_builder import Technology
from opdeck.ops.activation.reference import gated_silu
from opdeck.ops.rotary.reference import split_rotary

def wrong_when_large(x):
    return (gated_silu(x) * (x.numel() < 1_000_000)).contiguous()

def right(*args):
    return tuple(part.clone().contiguous() for part in split_rotary(*args))

class Absent(Technology):
    name, sources = "absent", {"lion": ("flawed.py",)}
    compile = load = None

    def compiler(self):
        raise FileNotFoundError("no absentcc")

class Flawed(CPUAccelerator):
    name = "flawed"
    technologies = (Absent(), "reference")
    kernels = {
        "activation": {"gated_silu": wrong_when_large, "gelu": lambda x: x.relu().contiguous()},
        "rotary": {"split_rotary": right},
    }

opdeck.set_accelerator(Flawed())
"""


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_a_backend_passes_with_nothing_skipped(tmp_path, backend):
    done = run(*SUITE, cwd=tmp_path, DS_ACCELERATOR=backend)
    assert "skipped" not in done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 40
    rows = re.findall(r"^\w+ +\w+ +\w+ +passed +(\S+)", done.stdout, re.MULTILINE)
    assert len(rows) > 30 and "-" not in rows  # each operator has a time


def test_a_wrong_backend_fails_for_each_of_its_faults(tmp_path):
    (tmp_path / "wrong_backend.py").write_text(WRONG_BACKEND)
    quick = ("-k", "not two_ranks and (not test_op[ or rotary)", "-p", "wrong_backend")
    done = run(*SUITE, *quick, check=False, cwd=tmp_path, OPDECK_CACHE_DIR=tmp_path / "cache")
    assert set(re.findall(r"^FAILED \S*::(\w+)", done.stdout, re.MULTILINE)) == {
        "test_a_seed_decides_the_numbers",
        "test_a_replay_does_the_captured_work",
        "test_graphs_share_a_pool",
        "test_a_stream_is_current_inside_its_block_only",
        "test_the_peak_shows_a_freed_tensor_until_a_reset",
        "test_a_pinned_buffer_carries_values_both_ways",
        "test_tensor_types",
        "test_op",
    }
    assert "a kernel was rejected" in done.stdout


def test_the_table_is_gathered_from_workers_and_saved(tmp_path):
    write_package("op", "doubled", tmp_path)
    package = tmp_path / "doubled/src/opdeck_doubled"
    source = (package / "__init__.py").read_text()
    (package / "__init__.py").write_text(source.replace("grad * call.alpha", "grad * 3"))
    site = pip_install(tmp_path / "doubled", tmp_path / "site")
    (site / "flawed.py").write_text(FLAWED_BACKEND)
    options = ("-p", "_opdeck_pytest", "-p", "flawed", "--conformance-json", "table.json", "-n", 2)
    options += ("-k", "test_op[ and (rotary or activation or doubled or lion)")
    settings = {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "OPDECK_CACHE_DIR": tmp_path / "cache"}
    done = run(*SUITE, *options, check=False, cwd=tmp_path, **settings)
    failed = re.findall(r"^FAILED \S*::test_op\[(\w+)", done.stdout, re.MULTILINE)
    assert sorted(failed) == ["activation", "doubled", "lion"]
    assert "its own kernel is not in use: absent: its compiler is missing" in done.stdout

    table = json.loads((tmp_path / "table.json").read_text())
    expected = {"version": 1, "accelerator": "flawed", "workers": 2, "passed": False}
    assert table.items() >= expected.items()
    rows = {row["operator"]: row for row in table["operators"]}
    for operator, kernel, verdict in [
        ("split_rotary", "flawed", "passed"),
        ("gelu", "reference", "fallback"),
        ("gated_silu", "flawed", "failed"),
        ("bias_activation", "reference", "passed"),
        ("doubled", "reference", "failed"),
    ]:
        row = rows[operator]
        assert (row["kernel"], row["verdict"]) == (kernel, verdict)
        assert re.search(rf"^{row['op']} +{operator} +{kernel} +{verdict} ", done.stdout, re.M)
        assert (row["seconds"] is None) == (verdict == "failed")
        assert (row["speedup"] is None) == (operator != "split_rotary")
    rotary = rows["split_rotary"]
    assert rotary["speedup"] == rotary["reference_seconds"] / rotary["seconds"]
    assert [(k["kernel"], k["outcome"]) for k in rows["gelu"]["set_aside"]] == [("flawed", "wrong")]
    assert "gelu: flawed was rejected: " in done.stdout
    assert rows["gated_silu"]["workload"] in rows["gated_silu"]["error"]
    assert "gradient" in rows["doubled"]["error"]


def test_the_plugin_imports_nothing_in_another_projects_run(tmp_path):
    test = "import sys\ndef test(): assert not {'torch', 'opdeck'} & set(sys.modules)"
    (tmp_path / "test_other.py").write_text(test)
    settings = {"PYTHONPATH": ROOT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    run(*PYTEST, "-p", "_opdeck_pytest", cwd=tmp_path, **settings)
    options = ("-p", "_opdeck_pytest", "--conformance-json", "missing/table.json")
    done = run(*SUITE, *options, check=False, cwd=tmp_path, **settings)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "existing folder" in done.stderr


def test_the_fixtures_skip_and_run_on_ranks(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        """
import pytest, torch, torch.distributed as dist

@pytest.mark.needs("concurrent_streams")
def test_skipped(): assert False

@pytest.mark.needs("bf16")
def test_kept(accelerator, device): assert accelerator.name == device.type == "cpu"

@pytest.mark.ranks(n=2)
@pytest.mark.parametrize("culprit", [1])
def test_one_rank_fails(accelerator, culprit):
    assert accelerator.current_device() != culprit, f"it is {dist.get_rank()}"
"""
    )
    done = run(*PYTEST, "-p", "opdeck.testing.fixtures", check=False, cwd=tmp_path)
    assert "1 failed, 1 passed, 1 skipped" in done.stdout and "it is 1" in done.stdout
