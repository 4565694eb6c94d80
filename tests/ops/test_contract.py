"""Every op has the same files, and no operator, gradient or error type of its own making."""

import ast
import importlib
import pickle
import pickletools
import re
from pathlib import Path

import pytest
import torch

import opdeck
from opdeck import ops
from opdeck._migrations.table import PICKLED_NAMES
from opdeck.op_builder import all_ops
from opdeck.op_builder.checks import ArgumentError
from opdeck.op_builder.selection.harness import copy_arguments, corrupted_calls, samples_of
from opdeck.ops.all_reduce.layout import TIMED_OUT

PACKAGE = Path(opdeck.__file__).parent
OPS = {name: builder for name, builder in all_ops().items() if builder.is_built_in()}
each_op = pytest.mark.parametrize("builder", OPS.values(), ids=OPS)


def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def names_in(folder, *patterns):
    return {path.relative_to(folder).as_posix() for p in patterns for path in folder.glob(p)}


@each_op
def test_an_op_has_the_usual_files(builder):
    package = importlib.import_module(builder.package)
    expected = {"__init__.py", "operators.py", "reference.py", "samples.py", "workload.py"}
    expected.add("cpu/kernel.cpp")
    if package.__all__ != [type(builder).__name__]:
        expected.add("functions.py")
    if not all(operator.host_only for operator in builder.kernel_operators.values()):
        expected |= {"triton/__init__.py", "triton/programs.py"}
    files = names_in(builder.folder, "**/*.py", "**/*.cpp", "**/*.h")
    assert files >= expected and builder.sources == ("cpu/kernel.cpp",)
    assert all(
        re.fullmatch(r"(triton/|packings/)?\w+\.py|cpu/\w+\.h", name) for name in files - expected
    )
    assert len(names_in(builder.folder, "*.py")) <= 13


@each_op
def test_each_file_of_an_op_has_its_own_job(builder):
    _, *imports, exports = tree_of(builder.folder / "__init__.py").body
    assert all(isinstance(node, ast.ImportFrom) for node in imports)
    names = {alias.name for node in imports for alias in node.names}
    assert names == set(ast.literal_eval(exports.value))
    for name in names_in(builder.folder, "**/*.py"):
        source = (builder.folder / name).read_text(encoding="utf-8")
        if re.search(r"\b(Operators?|Composite|Collective)\(|\(OpBuilder\)", source):
            assert name == "operators.py"
        if re.search(r"^(import|from) triton", source, re.MULTILINE):
            assert name.startswith("triton/")
        if "@triton.jit" in source:
            assert name.endswith("programs.py")


@each_op
def test_triton_serves_every_operator_that_a_gpu_calls(builder):
    needed = {name for name, operator in builder.kernel_operators.items() if not operator.host_only}
    if needed:
        pytest.importorskip("triton")
        assert needed <= set(dir(importlib.import_module(builder.kernel_module("triton"))))


def undeclared_operators():
    declared = {
        f"{builder.namespace}::{operator.name}{twin}"
        for builder in all_ops().values()
        for operator in builder.operators
        for twin in ("", "_with_gradient", "_functional", "_in_place")
    }
    defined = torch._C._dispatch_get_all_op_names()
    ours = {name for name in defined if re.match(r"opdeck(?!_example)\w*::", name)}
    return ours - declared


def test_every_operator_is_declared_by_a_registered_builder():
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if re.search(r"(Library|custom_op|define)\(\s*f?.opdeck|contract\.definition", source):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
    assert not undeclared_operators()
    with torch.library._scoped_library("opdeck", "FRAGMENT") as library:
        library.define("stray(Tensor x) -> Tensor")
        assert undeclared_operators() == {"opdeck::stray"}


def test_no_op_has_a_gradient_or_an_error_type_of_its_own():
    """`RuntimeError` is for a failure that is no fault of the arguments."""
    found = []
    for path in (PACKAGE / "ops").rglob("*.py"):
        allowed = ["refusal", "RuntimeError", *["AssertionError"] * (path.name == "samples.py")]
        for node in ast.walk(tree_of(path)):
            if isinstance(node, ast.Raise) and node.exc:
                is_own = ast.unparse(node.exc).partition("(")[0] not in allowed
            elif isinstance(node, ast.ClassDef):
                bases = " ".join(map(ast.unparse, node.bases))
                is_own = bool(re.search("Error|Exception", bases))
            elif isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)):
                pattern = r"torch\.library|autograd(\.| import .*)Function|register_hook"
                is_own = bool(re.search(pattern, ast.unparse(node)))
            else:
                continue
            if is_own:
                found.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert not found


@each_op
def test_an_operator_refuses_only_with_an_argument_error(builder):
    refusals = 0
    for sample in {s.operator: s for s in samples_of(builder, quick=True)}.values():
        for _, args in corrupted_calls(sample.args):
            try:
                builder.kernel_operators[sample.operator](*copy_arguments(args))
            except ArgumentError:
                refusals += 1
            except RuntimeError as error:  # with another rank's number, a step waits in vain
                assert TIMED_OUT in str(error)
    assert refusals


X, STEP = torch.ones(2, 32), [torch.zeros(())]
LISTS = [X], [X], [X], [X], STEP
BAD_CALLS = {
    "adagrad_": lambda f: f(*LISTS[1:], lr=float("nan")),
    "adam_": lambda f: f(*LISTS, betas=(0.9,)),
    "add_layer_norm": lambda f: f(X, X, X),
    "add_rms_norm": lambda f: f(X, X, X),
    "bias_activation": lambda f: f(X, activation="tanh"),
    "causal_conv": lambda f: f(X, X),
    "decode_attention": lambda f: f(X, X, X),
    "dequantize": lambda f: f(X),
    "dequantize_embedding_rows": lambda f: f(X, 32),
    "dequantize_float": lambda f: f(X),
    "fake_quantize": lambda f: f(X, bits=3),
    "fake_quantize_": lambda f: f(X, group_size=0),
    "fill_random_embedding_rows": lambda f: f(X, 3.5),
    "gated_delta_rule": lambda f: f(X, X, X, X, X),
    "gated_rms_norm": lambda f: f(X, X, group_size=5),
    "gated_silu": lambda f: f(X[:, 1:]),
    "gelu": lambda f: f(X.long()),
    "lamb_": lambda f: f(*LISTS, trust_bounds=(1.0,)),
    "layer_norm": lambda f: f(X, X),
    "lion_": lambda f: f([X], [X.to_sparse()], [X], STEP),
    "pack_weight": lambda f: f(X, bits=3),
    "paged_attention": lambda f: f(X, X, X, X, X, X),
    "quantize": lambda f: f(X.long()),
    "quantize_embedding_rows": lambda f: f(X * torch.inf),
    "quantize_float": lambda f: f(X, "fp5"),
    "quantized_linear": lambda f: f(X[:, 1:], ops.pack_weight(X)),
    "rms_norm": lambda f: f(X, X),
    "selective_scan": lambda f: f(X, X, X, X, X),
    "split_rotary": lambda f: f(X, X, X, 1, 1),
    "tiled_attention": lambda f: f(X, X, X),
    "write_pages": lambda f: f(X, X, X, X, X),
}
# The sum takes any tensor. Its only error is the lack of a process group.
FUNCTIONS = [n for n in ops.__all__ if n.islower() and n != "all_reduce_sum"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_refuses_with_an_argument_error(name):
    with pytest.raises(ArgumentError, match=r"^opdeck: "):
        BAD_CALLS[name](getattr(ops, name))


def test_a_pickle_names_only_the_public_package():
    values = [ops.quantize(X), ops.quantize_float(X), ops.EmbeddingTable(3, 4), ops.rms_norm]
    data = pickle.dumps(values)
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {word for word in words if word.startswith("opdeck")} == {"opdeck.ops"}
    integers, floats, *others = pickle.loads(data)
    assert ops.dequantize(integers).equal(X) and ops.dequantize_float(floats).equal(X)
    assert others == values[2:]


def test_released_operators_keep_their_schemas():
    """A program that `torch.export` has saved names each operator and each of its arguments."""
    for schema in Path(__file__).with_name("released_schemas.txt").read_text().splitlines():
        name = schema.partition("(")[0].removeprefix("opdeck::")
        assert str(getattr(torch.ops.opdeck, name).default._schema) == schema


def test_what_earlier_releases_pickled_by_name_is_found():
    rows = {old: new for old, new in PICKLED_NAMES.items() if new.startswith("opdeck.ops:")}
    assert "opdeck.ops.float_quantizer._functions.FloatQuantizedTensor" in rows
    for old in rows:
        module, _, name = old.rpartition(".")
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(ops, name)
