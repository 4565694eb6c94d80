"""The manual's code runs, and its links lead somewhere."""

import re
import sys

import pytest
from support import ROOT, run

from opdeck.cli.new import write_package

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])


def code_of(page):
    """A block that cannot run alone is marked ```python title="fragment"."""
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    )


def files_of(page):
    """A block marked title="folder/file.py" is that whole file, for the page's code to use."""
    marked = r'^```\w+ title="(\S+\.\w+)"\n(.*?)^```'
    return dict(re.findall(marked, page.read_text(), re.MULTILINE | re.DOTALL))


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=name_of)
def test_the_samples_run(page, tmp_path):
    for name, text in {**files_of(page), "sample.py": code_of(page)}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    run(sys.executable, "sample.py", cwd=tmp_path)


def test_the_whole_op_is_what_opdeck_new_writes_and_runs_on_its_kernel(tmp_path):
    page = ROOT / "docs/writing-an-op.md"
    sources = write_package("op", "scaled_add", tmp_path) / "src"
    assert files_of(page) == {name: (sources / name).read_text() for name in files_of(page)}
    # test_the_samples_run builds those files, and so runs these two lines.
    assert 'assert builder.kernel().operators == {"scaled_add": "cpp"}' in code_of(page)
    assert "assert check_kernel(builder) ==" in code_of(page)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
