import ast
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch
from support import ROOT

from opdeck.accelerator import Accelerator, TorchAccelerator
from opdeck.backends.cpu import CPUAccelerator


@pytest.fixture(scope="module")
def deepspeed_members():
    """{name: (is a property, parameter names)}, read without importing DeepSpeed."""
    package = Path(importlib.util.find_spec("deepspeed").origin).parent
    tree = ast.parse((package / "accelerator/abstract_accelerator.py").read_text())
    members = {}
    for node in ast.walk(tree):
        decorators = [ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())]
        if "abc.abstractmethod" in decorators:
            members[node.name] = ("property" in decorators, [arg.arg for arg in node.args.args])
    assert len(members) == 65
    return members


@pytest.mark.parametrize("name", ["cpu", "cuda", "xpu", "hpu", "mps", "sim"])
def test_every_backend_offers_deepspeeds_members_with_their_parameters(deepspeed_members, name):
    module = importlib.import_module(f"opdeck.backends.{name}")
    backend = getattr(module, module.__all__[0])
    assert backend.name == name and not inspect.isabstract(backend)
    for member, (is_property, parameters) in deepspeed_members.items():
        for owner in (Accelerator, backend):
            ours = getattr(owner, member)
            assert isinstance(ours, property) == is_property, member
            if not is_property:
                found = list(inspect.signature(ours).parameters.values())
                assert [p.name for p in found[: len(parameters)]] == parameters, member
                assert all(p.default is not p.empty for p in found[len(parameters) :]), member


@pytest.mark.parametrize("name", ["cpu", "cuda", "xpu", "hpu", "mps", "sim", "xla"])
def test_every_backend_takes_torch_cudas_arguments(name):
    module = importlib.import_module(f"opdeck.backends.{name}")
    backend = getattr(module, module.__all__[0])
    shared = [member for member in torch.cuda.__all__ if hasattr(Accelerator, member)]
    shared = [member for member in shared if callable(getattr(Accelerator, member))]
    shared.remove("random")  # a module there, and DeepSpeed's method here
    assert len(shared) > 35
    for member in shared:
        theirs = inspect.signature(getattr(torch.cuda, member)).parameters
        for owner in (Accelerator, backend):
            ours = inspect.signature(getattr(owner, member))
            ours.bind(None, **theirs), ours.bind(None, *theirs)


def test_the_conformance_suite_uses_every_member(deepspeed_members):
    suite = "".join(path.read_text() for path in ROOT.glob("opdeck/testing/conformance/test_*.py"))
    members = {*deepspeed_members, *(name for name in dir(Accelerator) if name[0] != "_")}
    settings = {"has_capability", "interface_version", "priority", "technologies"}
    settings |= {"visibility_variables", "env_prefixes", "compile_backend", "traits"}
    settings |= {"join_process_group", "select_rank_device"}  # called by init_distributed
    unused = [name for name in members - settings if not re.search(rf'[."]{name}\b', suite)]
    assert not unused


def test_the_core_is_abstract_and_small():
    with pytest.raises(TypeError, match="abstract"):
        Accelerator()
    abstract = Accelerator.__abstractmethods__
    properties = {name for name in abstract if isinstance(getattr(Accelerator, name), property)}
    assert {"Stream", "Event", "FloatTensor", "BFloat16Tensor"} <= properties
    assert len(properties) == 9 and len(abstract - properties) <= 15
    assert not TorchAccelerator.__abstractmethods__


def test_bad_arguments_name_their_cause():
    cpu = CPUAccelerator()
    with pytest.raises(ValueError, match=r"unknown capability 'graph'.*graphs"):
        cpu.supports("graph")
    with pytest.raises(ValueError, match="expected a cpu device, not cuda:0"):
        cpu.set_device("cuda:0")
    with pytest.raises(ValueError, match=r"integer from 0 up, not 1\.5"):
        cpu.set_device(1.5)
    with pytest.raises(TypeError, match="expected a tensor to pin, not list"):
        cpu.pin_memory([1])
    with pytest.raises(RuntimeError, match="without a range_push"):
        cpu.range_pop()
