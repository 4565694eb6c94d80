"""An edit to anything that an outside op's kernel is made of takes effect."""

import importlib
import re
import shutil
import subprocess
import sys

import pytest
import torch

from opdeck.op_builder import KernelFallbackWarning, Target, all_ops
from opdeck.op_builder.build import cpp, cuda, isa
from opdeck.op_builder.contract.kernel import Candidate
from opdeck.op_builder.selection import verdicts

X = torch.tensor([1.0, 2.0])
FACTOR = "constexpr float kFactor = {};"


def declare(shop, **attributes):
    lines = (f"ScaleBuilder.{name} = {value!r}\n" for name, value in attributes.items())
    shop.write("__init__.py", (shop.folder / "__init__.py").read_text() + "".join(lines))


def runs_natively(shop):
    op = shop.builder().load()
    return op.kernel.name == "cpp" and op.scale(X).tolist() == [2, 4]


@pytest.fixture
def outside(shop):
    """A header that is not in the package."""
    (header := shop.root / "inc #1\N{IDEOGRAPHIC SPACE}$x" / "outside.h").parent.mkdir()
    header.write_text(FACTOR.format(2))
    shop.write("factor.h", "#include <outside.h>")
    return header


def set_aside(shop, cause):
    with pytest.warns(KernelFallbackWarning, match=cause):
        return shop.builder().kernel().name == "reference"


@pytest.mark.parametrize("way", ["-I", "-isystem", "CPATH", "a macro"])
def test_an_edited_header_is_rebuilt_and_checked_again(shop, outside, monkeypatch, way):
    if way == "CPATH":
        monkeypatch.setenv(way, str(outside.parent))
    elif way == "a macro":
        shop.write("factor.h", "#include HEADER")
        outside = outside.rename(shop.folder / "chosen.h")
        declare(shop, cxx_flags=('-DHEADER="chosen.h"',))
    else:
        declare(shop, cxx_flags=(way, str(outside.parent)))
    assert runs_natively(shop)
    outside.write_text(FACTOR.format(3))
    assert set_aside(shop, "disagrees with the reference") and shop.compilations == 2

    outside.write_text(FACTOR.format(2))
    monkeypatch.delattr(subprocess, "Popen")
    assert runs_natively(shop)


def test_an_old_library_never_stands_in_for_an_edited_header(shop, outside):
    declare(shop, cxx_flags=(f"-I{outside.parent}",))
    assert runs_natively(shop)
    outside.write_text("#error half an edit")
    assert set_aside(shop, "half an edit")
    outside.unlink()
    assert set_aside(shop, "outside.h")
    shop.compiler.unlink()
    assert runs_natively(shop)  # a machine with the cache, but no compiler and no headers
    shutil.move(shop.cache, shop.folder / "_prebuilt")
    assert runs_natively(shop)  # and one with a package that ships the library
    outside.write_text(FACTOR.format(3))
    assert set_aside(shop, "no C\\+\\+ compiler")


def test_a_header_that_cannot_be_tracked_is_not_built(shop, outside):
    outside.parent.rename(folder := shop.root / "a\ttab")
    declare(shop, cxx_flags=(f"-I{folder}",))
    assert set_aside(shop, "would go unnoticed") and shop.compilations == 0


def test_a_new_header_that_hides_the_old_one(shop, outside):
    (first := shop.root / "first").mkdir()
    declare(shop, cxx_flags=(f"-I{first}", f"-I{outside.parent}"))
    assert runs_natively(shop)
    (first / outside.name).write_text(FACTOR.format(3))
    assert set_aside(shop, "disagrees with the reference")


def test_a_moved_package_needs_no_build_and_its_own_headers_count(shop, monkeypatch):
    shop.write("factor.h", '#define HEADER "chosen.h"\n#include HEADER')
    shop.write("chosen.h", FACTOR.format(2))
    assert runs_natively(shop)
    copy = shutil.copytree(shop.folder, shop.root / "elsewhere")
    monkeypatch.setattr(type(shop.builder()), "folder", copy)
    assert runs_natively(shop) and shop.compilations == 1
    (copy / "chosen.h").write_text(FACTOR.format(3))
    assert set_aside(shop, "disagrees with the reference")


def test_a_static_library_and_a_damaged_record(shop):
    (archive := shop.root / "libextra.a").write_bytes(b"!<arch>\n")
    declare(shop, link_flags=(f"-L{shop.root}", "-lextra"))
    recipe = cpp.recipe(shop.builder(), isa.all_levels()[-1])
    recipe.build_into(shop.cache)
    (record,) = shop.cache.glob("*/*.json")
    record.write_bytes(record.read_bytes()[:100])
    assert runs_natively(shop) and shop.compilations == 2
    archive.write_bytes(b"!<thin>\n")
    assert recipe._existing() is None


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_header_that_only_one_gpu_architecture_reads(shop, outside, monkeypatch):
    shop.write("kernel.cu", "#if __CUDA_ARCH__ == 800\n#include <outside.h>\n#endif")
    outside.parent.rename(folder := shop.root / "for nvcc")
    declare(shop, sources=("kernel.cu",), nvcc_flags=(f"-I{folder}",))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    recipe = cuda.recipe(shop.builder(), ["sm_80", "sm_90"])
    assert recipe.build_into(shop.cache) == recipe._existing()
    (folder / outside.name).write_text(FACTOR.format(3))
    assert recipe._existing() is None


def test_our_own_recipes_hold_all_of_their_code():
    """So their builds need no record, and a prebuilt library is all that a wheel ships."""
    builders = [op for op in all_ops().values() if op.is_built_in() and op.sources]
    assert builders
    for builder in builders:
        assert not any(flag[:2] in ("-I", "-i") for flag in builder.cxx_flags)
        for code in cpp.recipe(builder, isa.all_levels()[-1])._code.values():
            assert not re.search(rb'#\s*include\s*[^\s<"]', code)


@pytest.mark.parametrize(
    ("op", "edited"),
    [
        ("lion", "lion/reference.py"),
        ("lion", "_common/optimizers/reference.py"),
        ("lion", "_common/optimizers/samples.py"),
        ("norm", "_common/sampling.py"),
        ("embedding_training", "adam/reference.py"),
    ],
)
def test_our_own_verdicts_follow_shared_references_and_samples(tmp_path, monkeypatch, op, edited):
    builder = all_ops()[op]
    candidate = Candidate("cpp", None, None, fingerprint=str)
    original = verdicts._path(builder, candidate)
    ours = builder.folder.parent
    for name in ("same", "edited"):
        shutil.copytree(ours, tmp_path / name, ignore=shutil.ignore_patterns("cpu", "__pycache__"))
    (tmp_path / "edited" / edited).write_text("")
    for name in ("same", "edited"):
        monkeypatch.setattr(type(builder), "folder", tmp_path / name / op)
        assert (verdicts._path(builder, candidate) == original) is (name == "same")


@pytest.mark.parametrize("user", ["kernel", "reference", "backend"])
@pytest.mark.parametrize("place", ["a subpackage", "another package"])
def test_a_verdict_follows_imported_helpers(shop, monkeypatch, user, place):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    own = place == "a subpackage"
    helpers = f"{shop.package}.helpers" if own else f"{shop.package}_helpers"
    (folder := shop.root / helpers.replace(".", "/")).mkdir()
    (folder / "__init__.py").write_text("from .numbers import FACTOR")
    (folder / "numbers.py").write_text("FACTOR = 3")
    code = f"def scale(x):\n    from {helpers} import FACTOR\n    return x * FACTOR"
    shop.write("python_kernel.py", "def scale(x):\n    return x * 2")
    target = Target("test", "cpu", ("python", "reference"))
    if user == "backend":
        (shop.root / f"{shop.package}_backend.py").write_text(code)
        importlib.invalidate_caches()
        scale = importlib.import_module(f"{shop.package}_backend").scale
        target = Target("test", "cpu", ("reference",), kernels={"scale": {"scale": scale}})
    else:
        shop.write("python_kernel.py" if user == "kernel" else "reference.py", code)
    with pytest.warns(KernelFallbackWarning, match="disagrees with the reference"):
        assert shop.builder(target).kernel().name == "reference"

    (folder / "numbers.py").write_text("FACTOR = 2.0")
    del sys.modules[helpers], sys.modules[f"{helpers}.numbers"]
    assert shop.builder(target).kernel().name != "reference"
