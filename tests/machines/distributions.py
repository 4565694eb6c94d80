"""Builds opdeck's packages from a copy of the checkout, and runs them away from it."""

import json
import shutil
import sys
from pathlib import Path

from support import ROOT, run

USER_JOB = Path(__file__).with_name("user_job.py")
_LEFT_OUT = shutil.ignore_patterns(
    ".*", "__pycache__", "*.egg-info", "_prebuilt", "bench-results", "build", "dist", "shared"
)

# Permissions do not bind root, whom containers run as, so the process itself refuses.
_LOCK_DOWN = """
import os, runpy, sys

def refuse(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull
    if writes or event == "os.mkdir":
        raise OSError(30, "Read-only file system", args[0])

sys.addaudithook(refuse)
runpy.run_module("opdeck", run_name="__main__")
"""


def copy_checkout(folder):
    def left_out(parent, names):
        environments = {name for name in names if Path(parent, name, "pyvenv.cfg").exists()}
        packages = {name for name in names if Path(parent, name, "__init__.py").exists()}
        return environments | (_LEFT_OUT(parent, names) - packages)  # a package is named build

    return shutil.copytree(ROOT, folder, ignore=left_out)


def build(source, kind, out, *options, **env):
    """`kind` is "sdist" or "wheel"."""
    env = {"OPDECK_BUILD_OPS": None, **env}
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", out, *options, source, **env)
    [package] = out.iterdir()
    return package


def verified_ops(*python, locked_down=False, **options):
    """The ops of `opdeck report --verify`. Locked down, there is no compiler and no writing."""
    start = ("-m", "opdeck")
    if locked_down:
        start = ("-B", "-c", _LOCK_DOWN)
        options |= {"CXX": "no-compiler", "OPDECK_CACHE_DIR": options["cwd"] / "no-cache"}
        # Tensors without values import torch's compiler, which wants this folder to exist.
        options["TORCHINDUCTOR_CACHE_DIR"] = options["cwd"]
    done = run(*python, *start, "report", "--verify", "--json", **options)
    return json.loads(done.stdout)["ops"]


def assert_all(ops, names, kernel, reason):
    assert set(ops) == set(names)
    for name, op in ops.items():
        assert op["ok"] and op["kernel"] == kernel and reason in op["reason"], (name, op)


def assert_a_model_runs(*command, kernel, **options):
    prompt = "The fastest way to run a model is"
    arguments = ("distilbert/distilgpt2", prompt, "--quantize", "int8", "--max-new-tokens", 8)
    shown = run(*command, "run", *arguments, **options).stdout
    assert f"linear: {kernel}" in shown and f"norm: {kernel}" in shown, shown
    assert "the same best token at 7 of 8" in shown or "at 8 of 8" in shown, shown
