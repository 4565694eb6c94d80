"""Helpers that several test folders share."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**changes):
    """This process's environment with `changes`; None removes a variable."""
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, check=True, cwd=None, **env):
    done = subprocess.run(
        [str(word) for word in command],
        env=environment(**env),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    if check:
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_python(code, *args, **options):
    """Run `code` in a fresh interpreter. Upper-case options are environment variables."""
    return run(sys.executable, "-c", textwrap.dedent(code), *args, **options)


def install_example(name, folder):
    """Install examples/`name` under `folder`, and return the entry for PYTHONPATH."""
    source = shutil.copytree(ROOT / "examples" / name, folder / "source")
    site = folder / "site"
    pip = (sys.executable, "-m", "pip", "install", "--no-index", "--no-deps")
    run(*pip, "--no-build-isolation", "--target", site, source)
    return site
