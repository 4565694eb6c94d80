"""The manual's examples run. manual.py says how a block is marked."""

import os
import sys
from pathlib import Path

import pytest
from manual import PAGES, ROOT, files_of, name_of, program_of
from support import run

from opdeck.cli.new import write_package


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=name_of)
def test_the_examples_run(page, tmp_path):
    for name, text in {**files_of(page), "example.py": program_of(page)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # An example may install a package that it has written, into a folder of its own.
    site = tmp_path / "site-packages"
    pip = {"PIP_TARGET": site, "PIP_NO_INDEX": 1, "PIP_NO_DEPS": 1, "PIP_NO_BUILD_ISOLATION": 0}
    packages = os.pathsep.join([str(ROOT), str(site)])
    run(sys.executable, "example.py", cwd=tmp_path, PATH=path, PYTHONPATH=packages, **pip)


def test_the_manuals_op_is_what_opdeck_new_writes_and_runs_on_its_kernel(tmp_path):
    page = ROOT / "docs/extending/writing-an-op.md"
    sources = write_package("op", "scaled_add", tmp_path) / "src"
    shown = {name: text for name, text in files_of(page).items() if name.startswith("opdeck_")}
    assert len(shown) == 3 and shown == {name: (sources / name).read_text() for name in shown}
    # test_the_examples_run builds those files, and so runs these two lines.
    assert 'assert builder.kernel().operators == {"scaled_add": "cpp"}' in program_of(page)
    assert "assert check_kernel(builder) ==" in program_of(page)
