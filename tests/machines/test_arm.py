"""Arm's own Python and torch under qemu, with kernels that a cross-compiler builds on first use."""

import json
import os
from pathlib import Path

import pytest
from machines.distributions import USER_JOB, assert_a_model_runs
from support import ROOT, run

from opdeck.op_builder import all_ops


@pytest.fixture(scope="module")
def python():
    """A launcher that is its own `sys.executable`, so that child processes are emulated too."""
    programs = Path(os.environ.get("MACHINES", ROOT / "build/machines"), "arm/bin")
    assert programs.exists(), f"{programs} is missing: `make test-arm` creates it"
    draft = programs / f"emulated-python-{os.getpid()}"
    draft.write_text(
        '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "${0%/*}/python3" "$@"\n'
    )
    draft.chmod(0o755)
    return draft.replace(programs / "emulated-python")


@pytest.fixture
def options(tmp_path):
    return {
        "cwd": tmp_path,
        "PYTHONPATH": ROOT,
        "PYTHONDONTWRITEBYTECODE": None,
        "CXX": "aarch64-linux-gnu-g++",
        "QEMU_CPU": "neoverse-n1",
    }


def test_the_cpu_backend_conforms_on_native_kernels(python, options, tmp_path):
    table = tmp_path / "table.json"
    pytest_alone = ("-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider")
    suite = ("-p", "_opdeck_pytest", "--pyargs", "opdeck.testing.conformance")
    run(python, *pytest_alone, *suite, "--conformance-json", table, **options)
    rows = json.loads(table.read_text())["operators"]
    assert {row["op"] for row in rows} == set(all_ops())
    assert {(row["kernel"], row["verdict"]) for row in rows} == {("cpp", "passed")}


# The A64FX has no dot product. Nor has a Cortex-A53, but there torch itself does not import.
@pytest.mark.parametrize(("cpu", "level"), [("a64fx", "baseline"), ("neoverse-n1", "neon_dot")])
def test_python_picks_the_level_of_the_processor(python, options, cpu, level):
    code = "import opdeck; print(opdeck.op_builder.all_ops()['activation'].kernel())"
    done = run(python, "-c", code, **options | {"QEMU_CPU": cpu})
    assert done.stdout.strip() == f"cpp ({level})"


def test_the_main_jobs_run(python, options):
    run(python, USER_JOB, **options)
    assert_a_model_runs(python, "-m", "opdeck", kernel="cpp", **options)
