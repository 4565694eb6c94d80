"""A throwaway op, `scale`, in a package of its own with a cache of its own."""

import importlib
import itertools
import shutil
import sys
import textwrap

import pytest
from support import environment

from opdeck.op_builder.selection import dispatch

FILES = {
    "__init__.py": """
        from opdeck.op_builder import OpBuilder, Operator
        from . import reference

        scale = Operator(
            "scale(Tensor x) -> Tensor", outputs=lambda x: x, reference=reference.scale
        )

        class ScaleBuilder(OpBuilder):
            NAME, namespace = "scale", __name__
            operators = (scale,)
            sources = ("kernel.cpp",)

        __all__ = ["scale"]
    """,
    "reference.py": "def scale(x):\n    return x * 2",
    "samples.py": """
        import torch
        from opdeck.op_builder import Sample

        def samples(generator, quick):
            yield Sample("scale", (torch.randn(5, generator=generator),), "five values")
    """,
    "factor.h": "constexpr float kFactor = 2;",
    "kernel.cpp": """
        #include <opdeck/register.h>
        #include <torch/csrc/stable/ops.h>
        #include "factor.h"

        torch::stable::Tensor scale(torch::stable::Tensor x) {
          auto y = torch::stable::clone(x);
          for (int64_t i = 0; i < y.numel(); ++i) static_cast<float*>(y.data_ptr())[i] *= kFactor;
          return y;
        }
        OPDECK_KERNELS(m) { m.impl("scale", TORCH_BOX(&scale)); }
    """,
}
# Compiles each set of sources once for the whole test run; `before` is shell code to run first.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && exit 0
case " $* " in *" -M "*) exec "{real}" "$@";; esac
echo run >> "{log}"
{before}
for output; do :; done
code() {{ find "{root}" -name '*.h' -o -name '*.cpp' -o -name '*.a' | sort | xargs -d '\\n' cat; }}
kept="{store}/$( (code; echo "$*" | grep -o ' -m[a-z0-9]*') | cksum)"
[ -f "$kept" ] || {{ "{real}" "$@" && cp "$output" "$kept"; }} || exit 1
cp "$kept" "$output"
"""
_numbers = itertools.count()


class Workshop:
    def __init__(self, root, store):
        self.package = f"scale_op_{next(_numbers)}"
        self.root, self.store = root, store
        self.folder, self.cache = root / self.package, root / "the cache"
        self.compiler, self.log = root / "my c++", root / "compiler.log"
        self.folder.mkdir(parents=True)
        self.log.touch()
        self.real = shutil.which("c++")
        for name, text in FILES.items():
            self.write(name, text)
        self.set_compiler()

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text) + "\n")
        importlib.invalidate_caches()

    def edit(self, name, old, new):
        source = (self.folder / name).read_text()
        assert old in source
        self.write(name, source.replace(old, new))

    def set_compiler(self, before=""):
        self.compiler.write_text(COMPILER.format(before=before, **vars(self)))
        self.compiler.chmod(0o755)

    def builder(self, target=None):
        """A builder that remembers as little as one in a new process."""
        dispatch.reset_kernels()
        return importlib.import_module(self.package).ScaleBuilder(target)

    def command(self, before=""):
        code = f"{before}\nimport {self.package} as op; print(op.ScaleBuilder().kernel().name)"
        return {"args": [sys.executable, "-c", code], "env": environment(PYTHONPATH=self.root)}

    @property
    def compilations(self):
        return len(self.log.read_text().split())

    @property
    def libraries(self):
        return sorted(self.cache.glob("scale-*/*.so"))


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture
def shop(tmp_path, store, monkeypatch):
    shop = Workshop(tmp_path / "a folder with spaces", store)
    monkeypatch.syspath_prepend(shop.root)
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(shop.cache))
    monkeypatch.setenv("CXX", str(shop.compiler))
    monkeypatch.setenv("OPDECK_CPU_ISA", "baseline")
    monkeypatch.delenv("OPDECK_KERNELS", raising=False)
    monkeypatch.setattr("opdeck.op_builder.selection.choice._warned", set())
    yield shop
    dispatch.reset_kernels()
