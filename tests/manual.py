"""The manual's pages and their code blocks.

A block's opening fence says how it is tested:

    ```python                   It runs, in one program with the page's other blocks.
    ```sh                       It runs in bash, at that point of the program.
    ```LANGUAGE title="a/b.py"  It is that whole file, which a later block uses.
    ```LANGUAGE test="FILE"     That file of tests runs it, since it needs a server or a device.
    ```sh run="no"              It installs, builds or measures. Its names and options are checked.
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


def files_of(page):
    return {block.marks["title"]: block.text for block in blocks_of(page) if "title" in block.marks}


def name_of(page):
    return page.relative_to(ROOT).as_posix()
