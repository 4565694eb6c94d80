"""How CUDA C++ sources meet TORCH_CUDA_ARCH_LIST and the toolkit. nvcc is a mock here."""

import os
from types import SimpleNamespace

import pytest
import torch

from opdeck.op_builder import KernelError
from opdeck.op_builder.build import cuda
from opdeck.op_builder.build.recipe import candidates


@pytest.fixture
def builder(tmp_path):
    (tmp_path / "kernel.cu").write_text("// a kernel")
    names = ("include_dirs", "nvcc_flags", "link_flags")
    sources = ("kernel.cpp", "kernel.cu")
    return SimpleNamespace(
        NAME="op",
        folder=tmp_path,
        is_built_in=lambda: True,
        sources=sources,
        kernel_operators={},
        **dict.fromkeys(names, ()),
    )


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """An nvcc of release 12.4 that notes its arguments, beside a torch built with CUDA 12.8."""
    nvcc = tmp_path / "cuda home" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo "tools, release 12.4, V12.4.131"\n'
        'printf "%s\\n" "$@" >> "$0.log"\nfor output; do :; done\necho library > "$output"\n'
    )
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(nvcc.parent.parent))
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    return nvcc.with_suffix(".log")


def test_each_architecture_is_one_flag_and_the_environment_is_unchanged(
    builder, toolkit, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0a;12.0+PTX")
    before = dict(os.environ)
    for _ in range(2):  # the second time, the cache answers
        cuda.recipe(builder, cuda.wanted_codes()).build_into(tmp_path / "cache")
    arguments = toolkit.read_text().splitlines()
    assert [word for word in arguments if "gencode" in word] == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]
    assert "-ltorch_cuda" in arguments and not any(word.endswith(".cpp") for word in arguments)
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("9.0 8.0;8.0, 9.0+PTX;", ["sm_80", "sm_90", "compute_90"]),
        ('"Ampere;8.6"\r', ["sm_80", "sm_86", "compute_86"]),
        ("", ["sm_89", "sm_90"]),
        ("native", ["sm_89", "sm_90"]),
    ],
)
def test_architectures(monkeypatch, text, codes):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 9), (9, 0)].__getitem__)
    assert cuda.wanted_codes() == codes


@pytest.mark.parametrize("word", ["90", "sm_90", "9.0+ptx", "-run"])
def test_a_wrong_architecture_is_named(monkeypatch, word):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"8.0;{word}")
    with pytest.raises(KernelError, match="TORCH_CUDA_ARCH_LIST holds") as raised:
        cuda.wanted_codes()
    assert repr(word) in str(raised.value)


def test_other_architectures_are_another_library(builder):
    names = {cuda.recipe(builder, codes).folder_name for codes in (["sm_80"], ["sm_90"])}
    assert len(names) == 2


def reason(builder):
    (candidate,) = candidates(cuda.Cuda(), builder)
    with pytest.raises(KernelError) as probed:
        candidate.probe()
    with pytest.raises(KernelError) as loaded:
        candidate.load()
    assert str(probed.value) == str(loaded.value)
    return str(probed.value)


def test_a_toolkit_of_another_major_release_is_explained(builder, toolkit, monkeypatch):
    assert "will be built for sm_90" in candidates(cuda.Cuda(), builder)[0].probe().reason
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "is from CUDA 12.4, but torch was built with CUDA 13.0" in reason(builder)


def test_a_missing_toolkit_is_explained(builder, toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "has no bin/nvcc: point it at the CUDA 12.8 toolkit" in reason(builder)
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setattr(cuda.shutil, "which", lambda *args, **kwargs: None)
    assert "nvcc was not found: install the CUDA 12.8 toolkit" in reason(builder)


def test_a_torch_without_cuda_is_explained(builder, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "needs a CUDA build of torch" in reason(builder)


def test_no_architecture_at_all_is_explained(builder, toolkit, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "no GPU is visible" in reason(builder)
