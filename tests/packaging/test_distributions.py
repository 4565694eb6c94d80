"""What the packages hold. `make test-packages` installs them, and prebuilds every op."""

import shutil
import sys
import tarfile
import zipfile

import pytest
from machines.distributions import assert_all, build, copy_checkout, verified_ops
from support import run, run_python

import opdeck
from opdeck.op_builder import all_ops
from opdeck.op_builder.build.isa import all_levels, architecture

NAME = f"opdeck-{opdeck.__version__}"
OFFLINE = ("--no-isolation", "--skip-dependency-check")
SMALL_OP = "activation"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout") / "opdeck")


@pytest.fixture(scope="module")
def small_source(source, tmp_path_factory):
    """A checkout with one op."""
    others = shutil.ignore_patterns(*set(all_ops()) - {SMALL_OP})
    return shutil.copytree(
        source,
        tmp_path_factory.mktemp("small") / "opdeck",
        ignore=lambda folder, names: others(folder, names) if folder.endswith("ops") else (),
    )


def test_a_wheel_built_from_the_sdist_holds_the_package_and_nothing_else(source, tmp_path):
    files = {str(p.relative_to(source)) for p in (source / "opdeck").rglob("*") if p.is_file()}
    with tarfile.open(build(source, "sdist", tmp_path / "sdist", *OFFLINE)) as archive:
        for name in ("docs/installing.md", *(path.name for path in source.glob("*.mk"))):
            assert f"{NAME}/{name}" in archive.getnames()
        shutil.unpack_archive(archive.name, tmp_path)
    wheel = build(tmp_path / NAME, "wheel", tmp_path / "wheel", *OFFLINE)
    assert wheel.name == f"{NAME}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not name.startswith(f"{NAME}.dist-info/")}
        entry_points = archive.read(f"{NAME}.dist-info/entry_points.txt").decode()
    assert held == {*files, "_opdeck_pytest.py"}
    assert {"opdeck/py.typed", "opdeck/cli/templates/op/package/kernel.cpp.tmpl"} <= held
    assert "[pytest11]\n_opdeck_pytest = _opdeck_pytest" in entry_points


def test_only_prebuilding_asks_for_torch(small_source):
    code = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"
    for setting, wanted in ((None, False), ("1", True)):
        done = run_python(code, cwd=small_source, OPDECK_BUILD_OPS=setting)
        assert ("torch" in done.stdout.splitlines()[-1]) == wanted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"CXX": "no-compiler"}, "no C++ compiler"),
        ({"OPDECK_BUILD_OPS": "yes"}, "is not one of: 0, 1"),
        ({"OPDECK_BUILD_LEVELS": "baseline avx3"}, "holds 'avx3', not one of"),
        ({"OPDECK_BUILD_FOR": "win_amd64"}, "needs OPDECK_BUILD_TORCH"),
    ],
)
def test_a_prebuild_that_cannot_happen_gives_no_wheel(small_source, tmp_path, settings, message):
    command = (sys.executable, "-m", "build", "--wheel", *OFFLINE, "-o", tmp_path, small_source)
    done = run(*command, check=False, **{"OPDECK_BUILD_OPS": "1", **settings})
    assert done.returncode and message in done.stdout + done.stderr
    assert not list(tmp_path.glob("*.whl"))


def test_a_prebuilt_wheel_needs_no_compiler_and_no_writable_folder(small_source, tmp_path):
    settings = {"OPDECK_BUILD_OPS": "1", "OPDECK_CACHE_DIR": tmp_path / "cache"}
    wheel = build(small_source, "wheel", tmp_path / "wheel", *OFFLINE, **settings)
    assert not (tmp_path / "cache").exists()  # so no library of an earlier build is shipped
    assert wheel.name == f"{NAME}-py3-none-linux_{architecture()}.whl"
    site = tmp_path / "site"
    shutil.unpack_archive(wheel, site, "zip")
    assert "Root-Is-Purelib: false" in (site / f"{NAME}.dist-info/WHEEL").read_text()
    built = [p for p in (site / "opdeck/ops" / SMALL_OP / "_prebuilt").rglob("*") if p.is_file()]
    assert sorted(p.parent.name.split("-")[1] for p in built) == sorted(
        level.name for level in all_levels()
    )
    # The commands import every op, so the others come along, unbuilt.
    for name, builder in all_ops().items():
        if name != SMALL_OP:
            shutil.copytree(builder.folder, site / "opdeck/ops" / name)
    ops = verified_ops(sys.executable, locked_down=True, cwd=tmp_path, PYTHONPATH=site)
    assert_all({SMALL_OP: ops.pop(SMALL_OP)}, [SMALL_OP], "cpp", "prebuilt for")
    assert_all(ops, set(all_ops()) - {SMALL_OP}, "reference", "no C++ compiler")

    plain = build(small_source, "wheel", tmp_path / "plain", *OFFLINE)
    with zipfile.ZipFile(plain) as archive:
        assert not [name for name in archive.namelist() if "_prebuilt" in name]
