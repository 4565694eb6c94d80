"""torch's private functions are used in one file, and its objects' private attributes are listed.

Another library's function that opdeck replaces is named by a patch, which is tested as such.
"""

import ast
import re

import pytest
import torch
from support import ROOT

# The private attributes that any file may use, under an object of torch's that has them.
LISTED = {
    torch.nn.Module(): {
        "_apply",
        "_backward_hooks",
        "_buffers",
        "_compiled_call_impl",
        "_forward_hooks",
        "_forward_pre_hooks",
        "_forward_pre_hooks_with_kwargs",
        "_load_from_state_dict",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_modules",
        "_parameters",
        "_register_state_dict_hook",
        "_replicate_for_data_parallel",
        "_save_to_state_dict",
        "_state_dict_hooks",
    },
    torch.ones(1): {"_version"},
    torch.UntypedStorage(0): {"_cdata"},
    torch.ops.aten.neg.default: {"_handle", "_schema"},
    torch.optim.SGD([torch.ones(1)]): set(),
}
UNLISTED = {name for owner in LISTED for name in dir(owner)}.difference(*LISTED.values())
UNLISTED.remove("_name")  # an operator has one, but so have ctypes' libraries
LOOKUPS = ("getattr", "hasattr", "setattr")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def full_name(node, aliases):
    """Of an expression that leads from a module through attributes, or else ""."""
    match node:
        case ast.Name(name):
            return aliases.get(name, "")
        case ast.Attribute(owner, name):
            pass
        case ast.Call(ast.Name(function), [owner, ast.Constant(str(name)), *_]) if (
            function in LOOKUPS
        ):
            pass
        case ast.Call(function, [ast.Constant(str(name)), *_]) | ast.Subscript(
            function, ast.Constant(str(name))
        ):
            importers = ("importlib.import_module", "sys.modules", "sys.modules.get")
            return name if full_name(function, aliases) in importers else ""
        case _:
            return ""
    return f"{prefix}.{name}" if (prefix := full_name(owner, aliases)) else ""


def private_uses(source):
    nodes, aliases, names = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = getattr(node, "module", None)
                names.add(name := f"{package}.{alias.name}" if package else alias.name)
                if package or alias.asname:
                    aliases[alias.asname or alias.name] = name
                else:
                    aliases[name.partition(".")[0]] = name.partition(".")[0]
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                aliases.setdefault(name, full_name(value, aliases))
    names |= {full_name(node, aliases) for node in nodes}
    found = {
        name
        for name in names
        if name.startswith("torch.")
        and not name.startswith("torch.ops.")  # an operator has a schema, whatever its name
        and any(map(is_private, name.split(".")))
    }
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {
        node.attr
        for node in attributes
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    used = {node.attr for node in attributes if is_private(node.attr)}
    return found | (used - own) & UNLISTED


def test_no_other_file_reaches_into_torch():
    paths = set(ROOT.glob("opdeck/**/*.py")) - {ROOT / "opdeck/_utils/torch_internals.py"}
    found = {path: private_uses(path.read_text(encoding="utf-8")) for path in paths}
    assert len(found) > 300
    assert not {str(path.relative_to(ROOT)): uses for path, uses in found.items() if uses}


def test_the_package_patches_nothing_with_mock():
    for path in ROOT.glob("opdeck/**/*.py"):
        assert not re.search(r"(import|from) unittest", path.read_text(encoding="utf-8")), path


def test_torch_still_has_the_listed_attributes():
    assert not [name for owner in LISTED for name in LISTED[owner] if not hasattr(owner, name)]


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C.Graph",
        "import torch.utils._pytree",
        "from torch.utils import _pytree as trees",
        "import torch.nn.functional as F; F._threshold",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "import torch; modules = torch.nn.modules.module; modules._global_forward_hooks",
        "import torch; getattr(torch, '_sync')",
        "import importlib; importlib.import_module('torch._dynamo')",
        "import sys; sys.modules['torch.optim.optimizer']._global_optimizer_pre_hooks",
        "def hooks(optimizer): return optimizer._optimizer_step_pre_hooks",
        "def base(tensor): return tensor._base",
    ],
)
def test_each_way_to_reach_a_private_name_is_found(source):
    assert private_uses(source)


def test_public_and_listed_names_pass():
    assert not private_uses("import os, torch; torch.__version__, os._exit, layer._parameters")
