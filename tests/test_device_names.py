"""The core names no device: a backend declares what sets it apart, or a check finds it."""

import ast
import re

import pytest
from support import ROOT

from opdeck.accelerator.discovery import own_backends

PACKAGE = ROOT / "opdeck"
DEVICES = {*own_backends(), "tpu", "npu", "mtia", "habana", "gaudi", "ipex", "rocm"} - {"cpu"}
# Their subject is the devices, or another library's names for them.
ABOUT_DEVICES = (
    *("backends/", "port/", "cli/port.py", "integrations/deepspeed/"),
    "integrations/transformers/kernel_hooks/layers.py",
)
# CUDA is also a language, and a target of Triton's.
TOOLCHAINS = re.compile(
    r"op_builder/(build|gpu)/|ops/.*/triton/|cli/(build|new).py|bench/suites/launch.py"
)
EXCEPTIONS = {
    ("_migrations/table.py", "sim"),  # a module's name in earlier pickles
    ("_utils/patching.py", "sim"),  # every patch is listed in one place, and that backend has two
    ("integrations/patches.py", "sim"),
    ("testing/conformance/test_keywords.py", "cuda"),  # every backend takes torch.cuda's keywords
    ("bench/embedding_training.py", "cuda"),  # a member of FBGEMM's enum
    ("graphs/cache.py", "cuda"),  # torch.backends.cuda has every device's attention flags
    ("op_builder/selection/technologies.py", "cuda"),  # the technology
    ("quantization/formats/settings.py", "cuda"),  # use_cuda_fp16, a key of GPTQ's files
}


def device_names(source):
    """Those in identifiers and strings, with their lines. Comments and docstrings may explain."""
    tree = ast.parse(source)
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and id(node) in prose:
            continue
        for text in (value for _, value in ast.iter_fields(node) if isinstance(value, str)):
            for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text):
                if word.lower() in DEVICES:
                    yield word, node.lineno


def test_no_device_is_named_outside_the_backends():
    found = []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if name.startswith(ABOUT_DEVICES):
            continue
        for word, line in device_names(path.read_text(encoding="utf-8")):
            is_language = word.lower() == "cuda" and TOOLCHAINS.match(name)
            if not is_language and (name, word.lower()) not in EXCEPTIONS:
                found.append(f"{name}:{line}: {word}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ('x.device.type == "xla"', ["xla"]),
        ("x.is_mps or torch.cuda", ["mps", "cuda"]),
        ("import torch_xla", ["xla"]),
        ("from opdeck.backends.sim import kernels", ["sim"]),
        ('key = f"AutocastXPU{x}"', ["XPU"]),
        ("class HPUKernel: pass", ["HPU"]),
        ('"""XLA rounds so."""\nsimple = dumps(xlabel)  # as on CUDA', []),
    ],
)
def test_the_search_finds_names_in_code_only(source, names):
    assert [word for word, _ in device_names(source)] == names
