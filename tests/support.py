"""Helpers that several test folders share."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from opdeck.op_builder import create_op_builder

ROOT = Path(__file__).parent.parent


def environment(**changes):
    """This process's environment with `changes`; None removes a variable."""
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, check=True, cwd=None, **env):
    done = subprocess.run(
        [str(word) for word in command],
        env=environment(**env),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    if check:
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_python(code, *args, **options):
    """Run `code` in a fresh interpreter. Upper-case options are environment variables."""
    return run(sys.executable, "-c", textwrap.dedent(code), *args, **options)


def pip_install(source, site, *options):
    """Install the package in `source` alone into `site`, which is then an entry for PYTHONPATH."""
    pip = (sys.executable, "-m", "pip", "install", "--no-index", "--no-deps")
    run(*pip, "--no-build-isolation", "--target", site, *options, source)
    return site


def install_example(name, folder):
    """Install examples/`name` under `folder`, and return the entry for PYTHONPATH."""
    source = shutil.copytree(ROOT / "examples" / name, folder / "source")
    return pip_install(source, folder / "site")


def native_only(*ops):
    """A fixture for a whole module, which fails it unless these ops run on their C++ kernels."""

    @pytest.fixture(autouse=True, scope="module")
    def check():
        assert [create_op_builder(op).kernel().name for op in ops] == ["cpp"] * len(ops)

    return check


def allocated_bytes(function):
    """All the tensor memory that `function` asks for, whether or not it keeps it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    return sum(max(0, event.nbytes()) for event in events if event.name() == "[memory]")


def operators(function):
    """The names of the operators that a call runs."""
    with torch.profiler.profile() as profile:
        function()
    return {event.name.removeprefix("opdeck::") for event in profile.events()}


def aside(package):
    """A folder for PYTHONPATH with a release of it that the environment cannot hold."""
    if not (folder := ROOT / "build" / "aside" / package).with_suffix(".ready").exists():
        pytest.skip(f"`make test-integrations` installs this {package}")
    if not hasattr(torch.jit, "script"):
        pytest.skip(f"this {package} needs TorchScript, which this torch has dropped")
    return folder
