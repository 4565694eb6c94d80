"""Each kind of package, installed by pip in a new environment outside the checkout."""

import os
import zipfile
from pathlib import Path
from venv import create

import pytest
from machines.distributions import (
    USER_JOB,
    assert_a_model_runs,
    assert_all,
    build,
    copy_checkout,
    verified_ops,
)
from support import ROOT, run

from opdeck.op_builder import all_ops
from opdeck.op_builder.build.isa import architecture

OPS = list(all_ops())
PINS = ROOT / "constraints.txt"
# Which of the two reaches a build environment depends on pip's version.
PINNED = {"PIP_CONSTRAINT": PINS, "PIP_BUILD_CONSTRAINT": PINS}


class User:
    """A new environment, with an empty cache of kernels."""

    def __init__(self, home):
        create(home / "venv", with_pip=True, symlinks=True)
        self.home, self.python = home, home / "venv/bin/python"
        self.options = {"cwd": home, "PYTHONPATH": None, "OPDECK_CACHE_DIR": home / "cache"}

    def pip(self, *words):
        run(self.python, "-m", "pip", *words, cwd=self.home, OPDECK_BUILD_OPS=None)

    def install(self, package, extra=None):
        self.pip("uninstall", "--yes", "opdeck")
        self.pip("install", "-c", PINS, package)
        if extra:  # on its own, since pip 23 refuses "name[extra] @ git+file:///"
            self.pip("install", "-c", PINS, f"opdeck[{extra}]")

    def does_the_main_jobs(self, **changes):
        options = self.options | changes
        used = run(self.python, USER_JOB, OPDECK_KERNELS="native", **options).stdout
        assert Path(used.strip()).is_relative_to(self.home)
        assert_a_model_runs(self.python.with_name("opdeck"), kernel="cpp", **options)


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    return User(tmp_path_factory.mktemp("user"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout") / "opdeck")


def test_with_torch_alone(user, source, tmp_path):
    """It stands first, before any extra is installed."""
    user.install(build(source, "wheel", tmp_path))
    assert_all(verified_ops(user.python, **user.options), OPS, "cpp", "built for")
    run(user.python, USER_JOB, **user.options)
    refused = run(user.python, "-m", "opdeck", "run", "a/b", "Hello", check=False, **user.options)
    assert refused.returncode == 1 and "'transformers' extra" in refused.stderr


@pytest.mark.parametrize("kind", ["sdist", "wheel", "git"])
def test_a_plain_package(user, source, tmp_path, kind):
    if kind == "git":
        author = ("-c", "user.name=opdeck", "-c", "user.email=opdeck@example.invalid")
        repository = copy_checkout(tmp_path / "repository")
        for command in (("init",), ("add", "."), (*author, "commit", "-m", "A copy")):
            run("git", *command, cwd=repository)
        package = f"git+{repository.as_uri()}"
    else:
        package = build(source, kind, tmp_path)
    user.install(package, "transformers")
    [record] = user.home.glob("venv/lib/*/site-packages/opdeck-*.dist-info/RECORD")
    top = {line.partition(",")[0].partition("/")[0] for line in record.read_text().splitlines()}
    top.discard("__pycache__")
    assert top == {"opdeck", "_opdeck_pytest.py", record.parent.name, ".."}  # and the command
    assert_all(verified_ops(user.python, **user.options), OPS, "cpp", "built for")
    user.does_the_main_jobs()


def _files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = [file for file in archive.infolist() if not file.is_dir()]
    return {file.filename: file.CRC for file in files if ".dist-info/" not in file.filename}


def test_a_prebuilt_wheel(user, source, tmp_path):
    wheel = build(source, "wheel", tmp_path, OPDECK_BUILD_OPS="1", **PINNED)
    assert wheel.name.endswith(f"-py3-none-linux_{architecture()}.whl")
    user.pip("install", "-c", PINS, "auditwheel", "patchelf", "pytest")
    # As the workflow does, which must leave every library as it is.
    repair = ("repair", "--exclude", "libtorch_cpu.so", "--wheel-dir", tmp_path / "repaired")
    path = os.pathsep.join([str(user.python.parent), os.environ["PATH"]])
    run(user.python, "-m", "auditwheel", *repair, wheel, PATH=path)
    [repaired] = (tmp_path / "repaired").glob("*-manylinux*.whl")
    assert _files_in(repaired) == _files_in(wheel)
    user.install(repaired, "transformers")
    options = user.options | {"PYTHONPATH": ROOT / "tests", "CXX": "no-compiler"}
    run(user.python, "-m", "machines.installed_wheel", **options)
    assert_all(verified_ops(user.python, locked_down=True, **user.options), OPS, "cpp", "prebuilt")
    user.does_the_main_jobs(CXX="no-compiler", OPDECK_CACHE_DIR="/dev/null/cache")
