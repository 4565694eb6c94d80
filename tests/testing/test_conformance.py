import re
import sys

import pytest
from support import ROOT, install_example, run, run_python

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
SUITE = (*PYTEST, "--pyargs", "opdeck.testing.conformance")

WRONG_BACKEND = """
import contextlib, torch, opdeck
from opdeck.backends.cpu import CPUAccelerator

class Wrong(CPUAccelerator):
    name = "wrong"
    technologies = ("reference",)
    kernels = {"norm": {"norm": lambda x, weight, bias, eps, rms: x.contiguous() * 0}}

    def manual_seed(self, seed): pass
    def replay_graph(self, graph): pass
    def stream(self, stream): return contextlib.nullcontext()
    def max_memory_allocated(self, device_index=None): return self.memory_allocated()
    def is_pinned(self, tensor): return True

    @property
    def HalfTensor(self): return torch.FloatTensor

opdeck.set_accelerator(Wrong())
"""


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_a_backend_passes_with_nothing_skipped(tmp_path, backend):
    done = run(*SUITE, cwd=tmp_path, DS_ACCELERATOR=backend)
    assert "skipped" not in done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 40


def test_a_wrong_backend_fails_for_each_of_its_faults(tmp_path):
    (tmp_path / "wrong_backend.py").write_text(WRONG_BACKEND)
    quick = ("-k", "not two_ranks and (not test_op[ or norm)", "-p", "wrong_backend")
    done = run(*SUITE, *quick, check=False, cwd=tmp_path, OPDECK_CACHE_DIR=tmp_path / "cache")
    assert set(re.findall(r"^FAILED \S*::(\w+)", done.stdout, re.MULTILINE)) == {
        "test_a_seed_decides_the_numbers",
        "test_a_replay_does_the_captured_work",
        "test_a_stream_is_current_inside_its_block_only",
        "test_the_peak_shows_a_freed_tensor_until_a_reset",
        "test_a_pinned_buffer_carries_values_both_ways",
        "test_tensor_types",
        "test_op",
    }
    assert "a kernel was set aside" in done.stdout


def test_the_example_plugin_is_short_installs_and_conforms(tmp_path):
    files = [path for path in (ROOT / "examples/backend_plugin").iterdir() if path.is_file()]
    assert sum(len(path.read_text().splitlines()) for path in files) < 50
    site = install_example("backend_plugin", tmp_path)
    run_python(
        """
        import os, sys, torch, opdeck
        assert "opdeck_acme" not in sys.modules
        assert opdeck.get_accelerator().name == "acme"
        x = torch.randn(3, 5)
        torch.testing.assert_close(opdeck.ops.rms_norm(x), torch.rms_norm(x, (5,), eps=1e-6))
        assert opdeck.get_accelerator().create_op_builder("norm").kernel().name == "acme"
        """,
        PYTHONPATH=site,
        DS_ACCELERATOR="acme",
    )
    quick = ("-k", "devices or norm")  # the rest is the CPU backend's
    run(*SUITE, *quick, cwd=tmp_path, PYTHONPATH=site, DS_ACCELERATOR="acme")


def test_the_fixtures_skip_and_run_on_ranks(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        """
import pytest, torch, torch.distributed as dist

@pytest.mark.needs("concurrent_streams")
def test_skipped(): assert False

@pytest.mark.needs("bf16")
def test_kept(accelerator, device): assert accelerator.name == device.type == "cpu"

@pytest.mark.ranks(2)
@pytest.mark.parametrize("culprit", [1])
def test_one_rank_fails(accelerator, culprit):
    assert accelerator.current_device() != culprit, f"it is {dist.get_rank()}"
"""
    )
    done = run(*PYTEST, "-p", "opdeck.testing.fixtures", check=False, cwd=tmp_path)
    assert "1 failed, 1 passed, 1 skipped" in done.stdout and "it is 1" in done.stdout
