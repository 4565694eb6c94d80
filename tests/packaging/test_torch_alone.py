"""With only its required packages, opdeck works, and what needs an extra names it."""

import importlib.metadata
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from machines.distributions import USER_JOB
from packaging.requirements import Requirement
from support import ROOT, run


def required_by(name):
    found = {name}
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            found |= required_by(requirement.name)
    return found


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment that holds links to opdeck and to what it requires, and nothing else."""
    folder = tmp_path_factory.mktemp("torch-alone")
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/python*/site-packages")
    (site / "opdeck").symlink_to(ROOT / "opdeck")
    for package in map(importlib.metadata.distribution, required_by("opdeck") - {"opdeck"}):
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / entry).exists():
                (site / entry).symlink_to(package.locate_file(entry))
    return folder / "bin" / Path(sys.executable).name


def test_everything_that_needs_no_extra_works(python, tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        subprocess.run([python, "-I", "-c", "import numpy"], check=True, capture_output=True)
    run(python, USER_JOB, cwd=tmp_path, PYTHONPATH=None)


NEEDS = {
    "opdeck.load_model('.')": "transformers",
    "opdeck.QuantizationConfig('int8')": "transformers",
    "command('quantize', '.', 'saved')": "transformers",
    "opdeck.save_model(torch.nn.Linear(2, 2), 'saved')": "transformers",
    "opdeck.kernelize(torch.nn.Linear(2, 2))": "transformers",
    "command('port', '.', status=2)": "port",
    "command('serve', '.', '--port', '0')": "serve",
    "opdeck.integrations.deepspeed.install()": "deepspeed",
    "command('run', 'distilbert/distilgpt2', 'Hello')": "transformers",
    "command('build', 'norm', '--target', 'cuda:90', '--out', 'kernels')": "cross-compile",
    "command('bench', 'model', '--quick')": "transformers",
}
ASK = """
import sys, torch, opdeck, opdeck.cli
from opdeck import *

def command(*words, status=1):
    assert opdeck.cli.main(words) == status

for call in sys.argv[1:]:
    try:
        eval(call)
    except ImportError as error:
        print(error, file=sys.stderr)
    print("=====", file=sys.stderr)
"""


def test_the_rest_names_its_extra(python, tmp_path):
    done = run(python, "-I", "-c", ASK, *NEEDS, cwd=tmp_path)
    extras = importlib.metadata.metadata("opdeck").get_all("Provides-Extra")
    for (call, extra), said in zip(NEEDS.items(), done.stderr.split("=====")[:-1], strict=True):
        assert extra in extras and f"'{extra}' extra" in said, (call, said)
