"""opdeck port on files and folders: what it prints, its exit status, and the bytes it keeps."""

import os
import shlex
import sys

import pytest
import yaml
from manual import blocks_tested_by
from support import ROOT

from opdeck.cli import main

BEFORE = "import torch\nif on:\n\tx.cuda()  # é\ny = 1\n"
AFTER = BEFORE.replace("torch\n", "torch\nfrom opdeck import get_accelerator\n").replace(
    ".cuda()", ".to(get_accelerator().device())"
)


@pytest.fixture
def port(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments):
        status = main(["port", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def write(path, text=BEFORE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_it_lists_and_fails_until_nothing_is_left(port, tmp_path):
    path = write(tmp_path / "a.py")
    status, out, err = port("a.py")
    assert (status, out) == (1, "a.py:3:4: x.cuda() -> x.to(get_accelerator().device())\n")
    assert "1 that --fix rewrites, 0 to port by hand" in err
    assert path.read_bytes() == BEFORE.encode()
    assert port("--fix", "a.py")[:2] == (0, "")
    written = path.stat()
    assert port("--fix", ".", "a.py")[:2] == port("a.py")[:2] == (0, "")
    assert (path.stat().st_ino, path.read_bytes()) == (written.st_ino, AFTER.encode())


def test_the_rest_is_listed_at_its_new_line(port, tmp_path):
    write(tmp_path / "a.py", BEFORE + "torch.cuda.ipc_collect()\n")
    status, out, _ = port("--fix", "a.py")
    assert status == 1
    assert out.startswith("a.py:6:1: torch.cuda.ipc_collect -> ")
    assert out.count("[by hand: ") == out.count("\n") == 1


def test_a_class_with_its_own_cuda_is_seen_from_other_files(port, tmp_path):
    caller = write(tmp_path / "a.py")
    batch = write(tmp_path / "b.py", "class Batch:\n  def cuda(self): ...\n")
    assert "[by hand: Batch in b.py has a method `cuda` but no `to`]" in port("--fix", ".")[1]
    assert caller.read_bytes() == BEFORE.encode()
    write(batch, batch.read_text() + "  def to(self, device): ...\n")
    port("--fix", ".")
    assert caller.read_bytes() == AFTER.encode()


def test_a_flag_that_another_file_may_read_stays_false_without_cuda(port, tmp_path):
    text = "import torch\nGPU = torch.cuda.is_available()\nif GPU: x.cuda()\n"
    config = write(tmp_path / "config.py", text)
    user = write(tmp_path / "model.py", "from config import GPU\nif GPU: kernel()\n")
    status, out, err = port("--fix", "config.py")
    assert (status, config.read_text()) == (1, text)
    assert "the check on line 2 guards it" in out
    assert "# opdeck: ignore" in err
    user.unlink()
    assert port("--fix", "config.py")[0] == 0


FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("é\n", "é\r\n").encode(),
    "latin-1": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "form feed": lambda text: f"\f\n{text}\fz = 2\n".encode(),
    "what LibCST would tidy": lambda text: f"{text}try: f()\nexcept E : g()\n".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_other_byte_is_kept(port, tmp_path, form):
    path = tmp_path / "a.py"
    path.write_bytes(FORMS[form](BEFORE))
    assert port(path)[0] == 1
    assert port("--fix", path)[0] == 0
    assert path.read_bytes() == FORMS[form](AFTER)


BROKEN = {
    "syntax": (b"x.cuda()\ndef f(:\n", "line 2"),
    "with no use": (b"print 1\n", "line 1"),
    "encoding": (b"x.cuda('\xe9')\n", "cannot parse"),
    "unknown encoding": (b"# coding: none\nx.cuda()\n", "none"),
    "UTF-16": (BEFORE.encode("utf-16"), "null bytes"),
    "deep": (b"x.cuda()" + b" + 1" * 2000, "too deeply"),
    "deeper": (b"x.cuda()" + b" + 1" * 100_000, "too deeply"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_file_that_does_not_parse_is_named_and_untouched(port, tmp_path, fault):
    data, message = BROKEN[fault]
    (tmp_path / "bad.py").write_bytes(data)
    good = write(tmp_path / "good.py")
    status, _, err = port("--fix", ".")
    assert status == 2
    assert err.startswith("opdeck: bad.py: ")
    assert message in err
    assert ((tmp_path / "bad.py").read_bytes(), good.read_bytes()) == (data, AFTER.encode())


def test_a_missing_path_stops_it_before_any_change(port, tmp_path):
    path = write(tmp_path / "a.py")
    assert port("--fix", "a.py", "b.py") == (2, "", "opdeck: there is no file or folder b.py\n")
    assert path.read_bytes() == BEFORE.encode()


def test_a_folder_is_searched_for_the_projects_own_code(port, tmp_path):
    for name in ("a", "b/c d", ".git/e", "env/lib/f", "lib/site-packages/g", "../outside/h"):
        write(tmp_path / "project" / f"{name}.py")
    write(tmp_path / "project/env/pyvenv.cfg")
    write(tmp_path / "project/notes.txt")
    (tmp_path / "project/linked").symlink_to(tmp_path / "outside")
    (tmp_path / "project/linked.py").symlink_to(tmp_path / "outside/h.py")
    listed = [line.split(":")[0] for line in port("project")[1].splitlines()]
    assert listed == [os.path.join("project", "a.py"), os.path.join("project", "b", "c d.py")]
    assert port("project/.git")[0] == port("project/env")[0] == 1  # a named one is searched


def test_a_named_link_stays_a_link_and_the_mode_is_kept(port, tmp_path):
    script = write(tmp_path / "train", f"#!/usr/bin/env python\n{BEFORE}")
    script.chmod(0o750)
    (tmp_path / "link.py").symlink_to(script)
    assert port("train")[0] == 1
    assert port("--fix", "link.py")[0] == 0
    assert script.read_bytes().endswith(AFTER.encode())
    assert (tmp_path / "link.py").is_symlink()
    assert script.stat().st_mode & 0o777 == 0o750


def test_a_read_only_file_is_untouched(port, tmp_path):
    path = write(tmp_path / "a.py")
    path.chmod(0o444)
    status, _, err = port("--fix", "a.py")
    assert (status, path.read_bytes()) == (2, BEFORE.encode())
    assert "a.py: it is read-only" in err


def test_a_failed_write_leaves_the_file_whole(port, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = write(tmp_path / "a.py")
    monkeypatch.setattr(os, "fsync", fail)
    status, _, err = port("--fix", "a.py")
    assert (status, path.read_bytes(), os.listdir()) == (2, BEFORE.encode(), ["a.py"])
    assert "a.py: No space left" in err


@pytest.mark.parametrize("name, message", [("a.ipynb", "nbconvert"), ("a.json", "not a Python")])
def test_other_files_are_refused_although_they_would_parse(port, tmp_path, name, message):
    path = write(tmp_path / name, '{"device": "cuda"}')
    status, _, err = port("--fix", name)
    assert (status, path.read_text()) == (2, '{"device": "cuda"}')
    assert message in err
    status, _, err = port(".")
    assert (status, name in err) == (0, name == "a.ipynb")


def test_it_says_which_extra_it_needs(port, monkeypatch):
    monkeypatch.setitem(sys.modules, "libcst", None)
    status, _, err = port(".")
    assert status == 2
    assert "'port' extra" in err


def test_the_pre_commit_hooks_run_the_command(port, tmp_path):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    [in_manual] = blocks_tested_by(__file__)
    [local_hook] = yaml.safe_load(in_manual.text)["repos"][0]["hooks"]
    for entry in (hook["entry"], local_hook["entry"]):
        program, *arguments = shlex.split(entry)
        assert (program, main([*arguments, str(write(tmp_path / "a.py"))])) == ("opdeck", 1)
    extra = f'port = ["{hook["additional_dependencies"][0]}"]'
    assert extra in (ROOT / "pyproject.toml").read_text()
