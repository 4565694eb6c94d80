"""Compiles an op's GPU kernels for a named architecture, on a machine with no GPU.

A Triton kernel is compiled as a real call would compile it: the op's own functions run on CPU
tensors, and each launch stops after compiling. The calls are the op's quick samples, or those of
`typical_calls()` if its Triton module has such a function.
"""

import contextlib
import importlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from opdeck._utils.errors import is_interruption
from opdeck._utils.imports import require
from opdeck.op_builder.build import cuda
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import KernelError
from opdeck.op_builder.contract.sample import Sample
from opdeck.op_builder.selection import choice
from opdeck.op_builder.selection.dispatch import reset_kernels
from opdeck.op_builder.selection.harness import samples_of

from .assembly import Resources, amd_resources, nvidia_resources

if TYPE_CHECKING:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

_TARGETS = r"cuda:(75|8[0679]|90|10[03]|110|12[01])|hip:gfx(9[\da]{2}|1\d{3})"
_OPTIONS = ("num_warps", "num_ctas", "num_stages", "enable_fp_fusion")


@dataclass(frozen=True)
class Architecture:
    backend: str
    model: str

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        if not re.fullmatch(_TARGETS, text):
            raise ValueError(
                f"{text!r} is not a target such as cuda:80, cuda:90 or hip:gfx942 "
                "(cuda takes a compute capability of 7.5 or later, without its dot)"
            )
        return cls(*text.split(":"))

    @property
    def name(self) -> str:
        return f"sm_{self.model}" if self.backend == "cuda" else self.model

    def for_triton(self) -> "GPUTarget":
        target = require("triton.backends.compiler", "cross-compile").GPUTarget
        if self.backend == "cuda":
            return target("cuda", int(self.model), 32)
        return target("hip", self.model, 64 if self.model.startswith("gfx9") else 32)


@dataclass(frozen=True)
class Artifact:
    """One compiled kernel, whose binary lies beside its assembly."""

    kernel: str
    call: str
    assembly: Path
    resources: Resources


def build(builder: Declaration, architecture: Architecture, folder: Path) -> Iterator[Artifact]:
    """Write the op's GPU code into `folder`/<op>."""
    folder = folder / builder.NAME
    taken: Counter[str] = Counter()

    def path_for(*words: str) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        parts = (re.sub(r"\W+", "_", word).strip("_") for word in (builder.NAME, *words))
        taken[name := "-".join(parts)] += 1  # a call may launch two forms of one program
        number = f"-{taken[name]}" if taken[name] > 1 else ""
        return folder / f"{name}{number}-{architecture.name}"

    if builder.kernel_module("triton"):
        require("triton", "cross-compile")  # before the kernels import it
        for sample, kernel in compile_calls(builder, architecture, _typical_calls(builder)):
            stem = path_for(kernel.name, sample.label or sample.operator)
            yield Artifact(kernel.name, sample.label, *_write(kernel, architecture, stem))
    if architecture.backend != "cuda":
        return
    for source in cuda.Cuda().sources_for(builder):
        stem = path_for(source.name)
        ptx, cubin = stem.with_suffix(".ptx"), stem.with_suffix(".cubin")
        cuda.compile_device_code(builder, source, architecture.name, ptx, cubin)
        resources = nvidia_resources(ptx.read_text(encoding="utf-8"), cubin)
        yield Artifact(source.name, "", ptx, resources)


def compile_calls(
    builder: Declaration, architecture: Architecture, calls: Iterable[Sample]
) -> Iterator[tuple[Sample, "CompiledKernel"]]:
    """Each distinct kernel that the calls would launch, with the first call that does."""
    if require("triton", "cross-compile").knobs.runtime.interpret:
        raise KernelError("Triton compiles nothing while TRITON_INTERPRET is set")
    module = _triton_module(builder)
    with _compiling_only(architecture) as kernels:
        for sample in calls:
            known = len(kernels)
            try:
                if sample.operator in builder.kernel_operators and hasattr(module, sample.operator):
                    getattr(module, sample.operator)(*sample.args)
            except Exception as error:
                if is_interruption(error):
                    raise
                raise KernelError(
                    f"{sample.operator} on {sample.label or 'a sample'} does not compile for "
                    f"{architecture.name}: {error}"
                ) from error
            yield from ((sample, kernel) for kernel in list(kernels.values())[known:])


def _triton_module(builder: Declaration) -> ModuleType:
    if (name := builder.kernel_module("triton")) is None:
        raise KernelError("it has no Triton kernel")
    return importlib.import_module(name)


def _typical_calls(builder: Declaration) -> Iterable[Sample]:
    if calls := getattr(_triton_module(builder), "typical_calls", None):
        return calls()
    if not builder.samplers():
        raise KernelError("it has neither typical_calls() nor samples to compile its kernels for")
    return samples_of(builder, quick=True)


@contextlib.contextmanager
def _compiling_only(
    architecture: Architecture,
) -> Iterator[dict[tuple[str, ...], "CompiledKernel"]]:
    """Compile and collect the kernels that would be launched. This affects the whole process."""
    triton, target = require("triton", "cross-compile"), architecture.for_triton()
    kernels: dict[tuple[str, ...], CompiledKernel] = {}

    def compile_instead(*, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        if (name := (fn.module, fn.name, key)) not in kernels:
            specialization = (compile["signature"], compile["constants"], *compile["configs"])
            source = triton.compiler.ASTSource(fn.jit_function, *specialization)
            kernels[name] = triton.compile(source, target, {o: compile[o] for o in _OPTIONS})
        return True  # so Triton launches nothing

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = compile_instead
        triton.runtime.driver.set_active(_driver(architecture))
        try:
            yield kernels
        finally:
            triton.runtime.driver.set_active(None)


@contextlib.contextmanager
def launching_nothing(architecture: Architecture, *builders: Declaration) -> Iterator[list[str]]:
    """Route the ops' calls to their Triton kernels, with a fake driver that launches nothing.

    The results are meaningless. It yields a list of the names of the kernels that would have run.
    """
    triton, launches = require("triton", "cross-compile"), []
    driver = _driver(architecture)
    driver.launcher_cls = lambda source, about: lambda *args: launches.append(about.name)
    driver.utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 2**20},
        load_binary=lambda *args: (object(), 0, 0, 0, 1024),
        unload_module=lambda module: None,
    )
    triton.runtime.driver.set_active(driver)
    try:
        for builder in builders:
            choice.choose_unchecked(builder)
        yield launches
    finally:
        reset_kernels()
        triton.runtime.driver.set_active(None)


def _driver(architecture: Architecture) -> SimpleNamespace:
    # Triton caches kernels by device, so a new one starts with an empty cache.
    target, device = architecture.for_triton(), object()
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: device,
        get_current_stream=lambda device: 0,
    )


def _write(
    kernel: "CompiledKernel", architecture: Architecture, stem: Path
) -> tuple[Path, Resources]:
    kinds = ("ptx", "cubin") if architecture.backend == "cuda" else ("amdgcn", "hsaco")
    assembly, binary = (stem.with_suffix(f".{kind}") for kind in kinds)
    text, code = (kernel.asm[kind] for kind in kinds)
    assembly.write_text(text, encoding="utf-8")
    binary.write_bytes(code)
    if architecture.backend == "cuda":
        return assembly, nvidia_resources(text, binary)
    return assembly, amd_resources(text)
