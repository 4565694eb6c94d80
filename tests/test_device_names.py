"""The core names no device: a backend declares what sets it apart, or a check finds it."""

import ast
import re

import pytest
from support import ROOT

from opdeck.accelerator.discovery import own_backends

PACKAGE = ROOT / "opdeck"
OTHER_NAMES = ("tpu", "npu", "mtia", "neuron", "habana", "gaudi", "ipex", "rocm", "hip", "nccl")
DEVICES = {*own_backends(), *OTHER_NAMES} - {"cpu"}
ABOUT_DEVICES = ("backends/", "port/")
EXCEPTIONS = {
    # CUDA is also a language, and with HIP a target of Triton's.
    "op_builder/build/cuda.py": {"cuda"},
    "op_builder/gpu/ahead_of_time.py": {"cuda", "hip"},
    "ops/linear/triton/planar_programs.py": {"cuda"},
    "ops/linear/triton/products.py": {"cuda"},
    "ops/linear/triton/programs.py": {"cuda"},
    "bench/suites/launch.py": {"cuda"},
    "cli/build.py": {"cuda", "hip"},
    "cli/new.py": {"cuda"},
    "cli/port.py": {"cuda"},
    # Other projects' names.
    "bench/embeddings/training.py": {"cuda"},  # a member of FBGEMM's enum
    "graphs/cache.py": {"cuda"},  # torch.backends.cuda has every device's attention flags
    "integrations/deepspeed/rebinding.py": {"cuda"},  # attributes of its modules
    "integrations/deepspeed/unserved.py": {"cuda", "nccl"},  # why some of its ops are not served
    "integrations/transformers/batching/methods.py": {"cuda", "nccl"},  # fields of its settings
    "integrations/transformers/kernel_hooks/layers.py": {
        *("cuda", "mps", "neuron", "npu", "rocm", "xpu")  # the device types that `kernels` takes
    },
    "quantization/formats/settings.py": {"cuda"},  # use_cuda_fp16, a key of GPTQ's files
    "testing/conformance/test_keywords.py": {"cuda"},  # every backend takes torch.cuda's keywords
    # Lists that are kept in one place: the modules in earlier pickles, and every patch.
    "_migrations/table.py": {"sim"},
    "_utils/patching.py": {"sim"},
    "integrations/patches.py": {"sim"},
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
    found, unused = [], {(name, word) for name, words in EXCEPTIONS.items() for word in words}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if name.startswith(ABOUT_DEVICES):
            continue
        for word, line in device_names(path.read_text(encoding="utf-8")):
            unused.discard((name, word.lower()))
            if word.lower() not in EXCEPTIONS.get(name, ()):
                found.append(f"{name}:{line}: {word}")
    assert not found, "\n".join(found)
    assert not unused, f"these exceptions are no longer needed: {sorted(unused)}"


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
