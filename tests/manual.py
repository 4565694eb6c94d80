"""The manual's pages and their code blocks.

A block's opening fence says how it is tested:

    ```python                   It runs, in one program with the page's other blocks.
    ```sh                       It runs in bash, at that point of the program.
    ```LANGUAGE title="a/b.py"  It is that whole file, which a later block uses.
    ```LANGUAGE test="FILE"     That file of tests gets it from `blocks_tested_by`, and checks it.
    ```sh run="no"              It installs, builds or measures. Its names and options are checked.

A `text` or `json` block shows output, which is not compared with the program's.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *MANUAL, *ROOT.glob("examples/*/README.md")])


@dataclass(frozen=True)
class Block:
    language: str
    marks: dict
    text: str


def blocks_of(page):
    fenced = re.findall(r"^```(\w*)(.*)\n((?s:.*?))^```", page.read_text("utf-8"), re.MULTILINE)
    return [
        Block(language, dict(re.findall(r'(\w+)="([^"]*)"', marks)), text)
        for language, marks, text in fenced
    ]


def blocks_tested_by(test_file):
    name = name_of(Path(test_file))
    return [block for page in PAGES for block in blocks_of(page) if block.marks.get("test") == name]


def files_of(page):
    return {block.marks["title"]: block.text for block in blocks_of(page) if "title" in block.marks}


def program_of(page):
    """The page's unmarked blocks, as one Python program."""
    steps = []
    for block in blocks_of(page):
        if block.marks:
            continue
        if block.language == "python":
            steps.append(block.text)
        elif block.language == "sh":
            command = ["bash", "-e", "-o", "pipefail", "-c", block.text]
            steps.append(f"__import__('subprocess').run({command!r}, check=True)\n")
    return "\n".join(steps)


def name_of(page):
    return page.relative_to(ROOT).as_posix()
