"""Which compiler builds a kernel, and what zig is told. tests/machines links with zig."""

import shlex
import subprocess
import sys

import pytest

from opdeck.op_builder import KernelError, KernelFallbackWarning, all_ops
from opdeck.op_builder.build import cpp, cxx, isa
from opdeck.op_builder.build.systems import HOST, WHEEL_SYSTEMS, System
from opdeck.op_builder.build.zig import Zig

WINDOWS = WHEEL_SYSTEMS["win_amd64"]
WRITE_A_LIBRARY = 'for output; do :; done; echo a library > "$output"'
# Each level's macros, besides those of the levels that it extends.
AVX2 = {"__AVX2__", "__FMA__", "__F16C__"}
AVX512 = AVX2 | {"__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"}
MACROS = {
    "baseline": set(),
    "avx2": AVX2,
    "avx2_vnni": AVX2 | {"__AVXVNNI__"},
    "avx512": AVX512,
    "avx512_vnni": AVX512 | {"__AVX512VNNI__"},
    "avx512_bf16": AVX512 | {"__AVX512VNNI__", "__AVX512BF16__"},
    "neon_dot": {"__ARM_FEATURE_DOTPROD"},
}


@pytest.fixture
def programs(shop, monkeypatch):
    """Puts a shell script on a PATH that holds nothing else."""
    (folder := shop.root / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    monkeypatch.delenv("CXX")

    def add(name, code):
        (folder / name).write_text(f"#!/bin/sh\n{code}\n")
        (folder / name).chmod(0o755)
        return str(folder / name)

    return add


def test_the_first_compiler_that_works_is_taken(programs):
    assert isinstance(cxx.find_cxx(), Zig)
    programs("c++", "exit 1")
    assert isinstance(cxx.find_cxx(), Zig)
    programs("g++", "echo Install a compiler first.")
    assert isinstance(cxx.find_cxx(), Zig)
    working = programs("clang++", WRITE_A_LIBRARY)
    assert cxx.find_cxx().command == (working,)


def test_a_cache_that_cannot_be_searched_hides_no_compiler(shop, programs, monkeypatch):
    # Permissions do not bind root, but the limit on a name's length does.
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(shop.root / ("x" * 300)))
    working = programs("c++", WRITE_A_LIBRARY)
    assert cxx.find_cxx().command == (working,)


@pytest.mark.parametrize("cause", ["no C", "unrecognized option"])
def test_the_warning_and_the_report_name_the_extra(shop, programs, monkeypatch, cause):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    if cause != "no C":
        programs("g++", f"echo {cause}; exit 1")
    assert "'compiler' extra" in shop.builder().is_compatible().reason
    with pytest.warns(KernelFallbackWarning, match=f"{cause}.*'compiler' extra"):
        assert shop.builder().kernel().name == "reference"


def test_a_compiler_that_has_built_a_kernel_is_not_tried_again(shop, programs, monkeypatch):
    program = programs("c++", WRITE_A_LIBRARY)
    cpp.recipe(all_ops()["lion"], isa.all_levels()[-1]).build_into(shop.cache)
    cxx._fault_of.cache_clear()
    monkeypatch.delattr(subprocess, "Popen")
    assert cxx.find_cxx().command == (program,)


@pytest.mark.parametrize("has_tools", [False, True])
def test_apples_stub_is_not_run_without_the_tools(shop, programs, monkeypatch, has_tools):
    monkeypatch.setattr(cxx, "HOST", System("darwin", "aarch64"))
    programs("xcode-select", f"exit {0 if has_tools else 2}")
    programs("c++", f'echo run >> "{shop.log}"; {WRITE_A_LIBRARY}')
    assert isinstance(cxx.find_cxx(), Zig) != has_tools
    assert shop.compilations == has_tools


def test_windows_takes_no_other_compiler(programs, monkeypatch):
    monkeypatch.setattr(cxx, "HOST", WINDOWS)
    monkeypatch.setenv("CXX", programs("g++", WRITE_A_LIBRARY))
    assert cxx.find_cxx().system == WINDOWS
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(KernelError, match="'compiler' extra"):
        cxx.find_cxx()


def macros(compiler, flags, folder):
    (source := folder / "empty.cpp").touch()
    words = compiler.run([*flags, "-dM", "-E", source]).split()
    return set(words) & set().union(*MACROS.values())


@pytest.mark.parametrize("tag", ["win_amd64", "manylinux_2_28_aarch64"])
def test_zig_gets_a_levels_instructions_and_no_others(shop, tag):
    system = WHEEL_SYSTEMS[tag]
    for level in isa.all_levels(system):
        assert macros(cxx.find_zig(system), level.flags, shop.root) == MACROS[level.name]


def test_zig_named_by_cxx_does_not_build_for_this_processor(shop, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-m", "ziglang", "c++", "-O1"]))
    assert macros(cxx.find_cxx(), (), shop.root) == set()


def test_zig_names_an_outside_ops_headers_with_no_writable_home(shop, programs, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "OPDECK_CACHE_DIR", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.setenv(name, str(shop.log / "beneath a file"))
    (shop.folder / "factor.h").write_bytes('#define HEADER "the é.h"\r\n#include HEADER'.encode())
    shop.write("the é.h", "constexpr float kFactor = 2;")
    recipe = cpp.recipe(shop.builder(), isa.all_levels()[0])
    assert shop.folder / "the é.h" in recipe.technology.dependencies(recipe.build)


def test_a_cross_build_has_the_key_that_its_system_computes(tmp_path):
    op, level = all_ops()["norm"], isa.all_levels()[-1]
    keys = {
        system: cpp.recipe(op, level, cpp.Cpp.cross(system, tmp_path)).folder_name
        for system in {HOST, *WHEEL_SYSTEMS.values()}
    }
    assert keys[HOST] == cpp.recipe(op, level).folder_name
    assert len(set(keys.values())) == len(keys)
