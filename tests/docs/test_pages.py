"""Every block of the manual is tested somewhere, and what is not run names things that exist."""

import re
import shlex
from xml.etree import ElementTree

import pytest
import tomllib
from manual import MANUAL, PAGES, ROOT, blocks_of, files_of, name_of, program_of
from support import run

from opdeck.cli import make_parser

OUTPUT_LANGUAGES = ("text", "json")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture(scope="module")
def targets():
    rules = run("make", "--print-data-base", "--question", "Makefile", cwd=ROOT).stdout
    return re.search(r"^\.PHONY: (.*)", rules, re.MULTILINE)[1].split()


def is_used(file_name, page):
    """Whether the page's program names the file or its package, or installs the folder."""
    assert re.fullmatch(r"\S+\.\w+", file_name), "a title is a file's name"
    program, module = program_of(page), re.split(r"[/.]", file_name)[0]
    if re.search(r"pip install .*\.", program) and "pyproject.toml" in files_of(page):
        return True
    return bool(module) and (
        file_name in program or re.search(rf"(import|from) {module}\b", program)
    )


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_block_is_run_checked_or_output(page):
    assert not re.search(r"^[ >]+```|^~~~", page.read_text("utf-8"), re.MULTILINE), "a hidden block"
    for block in blocks_of(page):
        if "test" in block.marks:
            assert "blocks_tested_by(__file__)" in (ROOT / block.marks["test"]).read_text("utf-8")
        elif "title" in block.marks:
            assert is_used(block.marks["title"], page), block.marks["title"]
        elif block.marks:
            assert (block.language, block.marks) == ("sh", {"run": "no"})
        else:
            assert block.language in ("python", "sh", *OUTPUT_LANGUAGES)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_that_are_not_run_have_valid_options(page):
    for block in blocks_of(page):
        if block.language != "sh" or not block.marks:
            continue
        for line in block.text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            while words and re.match(r"\w+=", words[0]):
                del words[0]
            if words[:1] == ["torchrun"] and "-m" in words:
                words = words[words.index("-m") + 1 :]
            if words[:1] == ["opdeck"]:
                make_parser().parse_args(words[1:])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_named_targets_and_extras_exist(page, targets):
    text = page.read_text("utf-8")
    for target in re.findall(r"(?:^|`)make ([a-z][a-z-]*)(?=`| +[#A-Z]|$)", text, re.MULTILINE):
        assert target in targets
    for extras in re.findall(r'(?<!-e )"(?:\.|opdeck)\[([\w,-]+)\]', text):
        assert set(extras.split(",")) <= set(EXTRAS)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [name_of(page) for page in MANUAL if f"({name_of(page)})" not in readme] == []


def test_the_chart_shows_the_readmes_table():
    table = (ROOT / "README.md").read_text("utf-8").partition("| Speed-up |\n|---|---|---|\n")[2]
    rows = [line.strip("| ").split(" | ") for line in table.partition("\n\n")[0].splitlines()]
    chart = ElementTree.parse(ROOT / "docs/speed.svg")
    texts = [element.text for element in chart.iterfind(".//{*}text")]
    assert [text for text in texts if text.endswith("×")] == [speedup for *_, speedup in rows]
    assert {work for work, *_ in rows} | {f"against {peer}" for _, peer, _ in rows} <= set(texts)
