"""The oldest torch that opdeck takes, and the oldest that has native kernels."""

import os
import sys
from pathlib import Path

import pytest
from machines.distributions import USER_JOB, assert_a_model_runs, assert_all, verified_ops
from support import ROOT, run

from opdeck.op_builder import all_ops

OPS = list(all_ops())
pytestmark = pytest.mark.xdist_group("one cache of kernels")


def python_with(version):
    python = Path(
        os.environ.get("MACHINES", ROOT / "build/machines"), f"torch-{version}/bin/python"
    )
    assert python.exists(), f"{python} is missing: `make test-machines` creates it"
    found = run(python, "-c", "import torch; print(torch.__version__)").stdout
    assert found.startswith(f"{version}.")
    return python


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    return {"cwd": folder, "PYTHONPATH": ROOT, "OPDECK_CACHE_DIR": folder / "cache"}


def test_kernels_built_under_2_10_load_under_this_torch_with_no_rebuild(options):
    assert_all(verified_ops(python_with("2.10"), **options), OPS, "cpp", "built for")
    libraries = set(options["OPDECK_CACHE_DIR"].rglob("*.so"))
    assert len(libraries) == len(OPS)
    for compiler in (None, "no-compiler"):
        assert_all(verified_ops(sys.executable, CXX=compiler, **options), OPS, "cpp", "built for")
    assert set(options["OPDECK_CACHE_DIR"].rglob("*.so")) == libraries


def test_kernels_built_under_this_torch_load_under_2_10(options):
    """So a prebuilt wheel serves every torch from 2.10 on, whichever one built it."""
    usual = options | {"OPDECK_CACHE_DIR": os.environ.get("OPDECK_CACHE_DIR")}
    run(sys.executable, "-m", "opdeck", "build", **usual)
    ops = verified_ops(python_with("2.10"), CXX="no-compiler", **usual)
    assert_all(ops, OPS, "cpp", "built for")


def test_on_2_8_the_report_says_why_the_kernels_are_references(options):
    ops = verified_ops(python_with("2.8"), **options)
    assert_all(ops, OPS, "reference", "native kernels need torch 2.10 or newer, not 2.8")


@pytest.mark.parametrize(("version", "kernel"), [("2.8", "reference"), ("2.10", "cpp")])
def test_the_main_jobs_run(version, kernel, options):
    python = python_with(version)
    run(python, USER_JOB, **options)
    assert_a_model_runs(python, "-m", "opdeck", kernel=kernel, **options)


@pytest.mark.parametrize("version", ["2.8", "2.10"])
def test_the_cpu_backend_conforms(version, options):
    suite = ("-p", "no:cacheprovider", "--pyargs", "opdeck.testing.conformance")
    run(python_with(version), "-m", "pytest", "-c", os.devnull, *suite, **options)
