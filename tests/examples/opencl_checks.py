"""examples/opencl_backend, installed as a user would install it, on PoCL.

`make test-opencl` runs this. Each step is a new process, with an empty cache of PoCL's own.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, environment, install_example, run

POCL = Path(os.environ.get("POCL", ROOT / "build" / "pocl"))

USE = """
import json, sys, warnings
import torch, opdeck
from opdeck.op_builder import check_kernel
from opdeck_opencl import runtime, technology

counts = {"compiled": 0, "launched": 0}

def counting(name, function):
    def call(*args):
        counts[name] += 1
        return function(*args)
    return call

technology.compile_source = counting("compiled", technology.compile_source)
runtime.Program.run = counting("launched", runtime.Program.run)
op, *steps = sys.argv[1:]
builder = opdeck.get_accelerator().create_op_builder(op)
if "race" in steps:
    print(flush=True), input()
with warnings.catch_warnings(record=True) as caught:
    kernel = builder.kernel()
found = {**counts, "operators": kernel.operators, "warnings": [str(w.message) for w in caught]}
if "all samples" in steps:
    found["samples"] = check_kernel(builder)
if op == "activation":
    x, before = torch.randn(3, 140).T.contiguous().T, counts["launched"]
    expected = torch.nn.functional.silu(x[:, :70]) * x[:, 70:]
    torch.testing.assert_close(opdeck.ops.gated_silu(x), expected)
    found["call launched"] = counts["launched"] - before
print(json.dumps(found))
"""
ON_OPENCL = dict.fromkeys(("bias_activation", "gated_silu", "gelu"), "opencl")
ON_OPENCL["gated_activation"] = "reference"  # a backend need not have every operator

OUTSIDE_OP = {
    "__init__.py": """
import torch
from opdeck.op_builder import OpBuilder, Operator, Sample

def samples(generator, quick):
    yield Sample("triple", (torch.randn(70, generator=generator),))

class TripleBuilder(OpBuilder):
    NAME, namespace = "triple", "outside"
    sources = ("kernel.cl",)
    operators = (
        Operator(
            "triple(Tensor x) -> Tensor",
            outputs=lambda x: x,
            reference=lambda x: x * 3,
            samples=samples,
        ),
    )
""",
    "kernel.cl": """
#include "matrix.h"
KERNEL triple(MATRIX(y), MATRIX(x), long width) {
  FOR_THIS_ITEMS_COLUMNS(i, width) STORE(y, 0, i, width - i, 3 * LOAD(x, 0, i, width - i));
}
""",
    "opencl_kernel.py": """
def triple(program, x):
    return program.run("triple", x.new_empty(x.shape), x, x.numel())
""",
    "../triple-1.dist-info/METADATA": "Name: triple\nVersion: 1\n",
    "../triple-1.dist-info/entry_points.txt": "[opdeck.ops]\ntriple = triple:TripleBuilder\n",
}


class Plugin:
    def __init__(self, folder):
        self.folder, self.site, self.cache = folder, folder / "site", folder / "cache"

    def settings(self):
        return {
            "PYTHONPATH": os.pathsep.join([str(self.site), str(ROOT)]),
            "DS_ACCELERATOR": "opencl",
            "OCL_ICD_VENDORS": POCL / "etc" / "OpenCL" / "vendors",
            "OPDECK_CACHE_DIR": self.cache,
            "OPDECK_KERNELS": None,
            "XDG_CACHE_HOME": tempfile.mkdtemp(prefix="driver-", dir=self.folder),
            "POCL_CACHE_DIR": None,
        }

    def use(self, op="activation", *steps):
        return json.loads(run(sys.executable, "-c", USE, op, *steps, **self.settings()).stdout)

    def command(self, *words, **changes):
        settings = self.settings() | changes
        return run(sys.executable, "-m", "opdeck", *words, check=False, **settings)

    def edit(self, name, old, new):
        path = self.site / "opdeck_opencl" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def binaries(self):
        return list(self.cache.glob("activation-*/*.bin"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """With its activation built and checked."""
    assert (POCL / ".ready").exists(), f"there is no PoCL in {POCL}: run `make test-opencl`"
    plugin = Plugin(tmp_path_factory.mktemp("opencl"))
    install_example("opencl_backend", plugin.folder)
    first = plugin.use()
    assert (first["compiled"], first["operators"], first["warnings"]) == (1, ON_OPENCL, [])
    assert first["launched"] > 0 and first["call launched"] == 1
    return plugin


@pytest.fixture
def plugin(installed, tmp_path):
    plugin = Plugin(tmp_path / "with spaces")
    shutil.copytree(installed.site, plugin.site)
    shutil.copytree(installed.cache, plugin.cache)
    return plugin


def test_its_norm_passes_every_sample(plugin):
    used = plugin.use("norm", "all samples")
    assert [name for name, kernel in used["operators"].items() if kernel == "opencl"] == ["norm"]
    assert used["samples"] > 50 and not used["warnings"]


def test_a_second_process_compiles_nothing_and_passes_every_sample(plugin):
    used = plugin.use("activation", "all samples")
    assert used["operators"] == ON_OPENCL and used["samples"] > 50
    assert (used["compiled"], used["launched"], used["call launched"]) == (0, 0, 1)
    # Nor does PoCL: all its machine code is what it unpacked from the binary.
    (binary,), unpacked = plugin.binaries(), list(plugin.folder.glob("driver-*/**/*.so"))
    assert unpacked and all(path.read_bytes() in binary.read_bytes() for path in unpacked)


def test_racing_processes_rebuild_a_truncated_binary_once(plugin):
    (binary,) = plugin.binaries()
    os.truncate(binary, binary.stat().st_size // 2)
    command = [sys.executable, "-c", USE, "activation", "race"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [
        subprocess.Popen(command, env=environment(**plugin.settings()), **pipes) for _ in range(2)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    results = [json.loads(racer.communicate()[0]) for racer in racers]
    assert sorted(result["compiled"] for result in results) == [0, 1]
    assert [result["operators"] for result in results] == [ON_OPENCL] * 2


def test_an_edited_launcher_is_checked_again_on_the_same_binary(plugin):
    plugin.edit("activation.py", "gate=0, factor=half", "gate=half, factor=0")
    used = plugin.use()
    assert (used["compiled"], used["call launched"]) == (0, 0)
    assert used["operators"] == ON_OPENCL | {"gated_silu": "reference"}


def test_a_wrong_header_is_rebuilt_and_set_aside_and_the_report_names_it(plugin):
    plugin.edit("include/matrix.h", "i < (width)", "i + LANES <= (width)")  # drops the tail
    used = plugin.use()
    assert set(used["operators"].values()) == {"reference"}
    assert (used["compiled"], used["call launched"]) == (1, 0)
    (warning,) = used["warnings"]
    assert "disagrees with the reference" in warning
    report = json.loads(plugin.command("report", "--json").stdout)
    activation, norm = report["ops"]["activation"], report["ops"]["norm"]
    assert not activation["ok"] and activation["reason"].startswith("opencl (")
    assert norm["kernel"] == "opencl + reference" and "will be built" in norm["reason"]
    assert "Portable Computing Language" in report["backends"]["opencl"]["reason"]
    assert not list(plugin.cache.glob("norm-*"))


def test_a_compile_error_is_shown_once_with_its_line(plugin):
    plugin.edit("activation.cl", "return x;", "return no_such_name;")
    built = plugin.command("build", "activation")
    assert built.returncode == 1
    for shown in (built.stdout + built.stderr, plugin.command("report").stdout):
        assert shown.count("undeclared identifier 'no_such_name'") == 1
        assert "activation.cl:17" in shown


def test_an_outside_op_brings_sources_for_it(plugin):
    for name, text in OUTSIDE_OP.items():
        path = plugin.site / "triple" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    used = plugin.use("triple")
    assert (used["compiled"], used["operators"]) == (1, {"triple": "opencl"})
    assert used["launched"] > 0


def test_without_a_driver_the_backend_says_why(plugin):
    (nothing := plugin.folder / "no drivers").mkdir()
    done = plugin.command("report", OCL_ICD_VENDORS=nothing)
    assert done.returncode == 1 and "no CL platforms available" in done.stderr
