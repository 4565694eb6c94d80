"""`opdeck new`, whose packages are installed and tested as their authors would do it."""

import ast
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from manual import blocks_tested_by
from support import ROOT, pip_install, run, run_python

from opdeck.cli import main
from opdeck.cli.new import write_package

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def failed_tests(done):
    return set(re.findall(r"^FAILED \S*::(\S+)", done.stdout, re.MULTILINE))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def install_editable(package, site):
    pip_install(package, site, "--editable")
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    return site


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("in_empty_folder")
def test_the_command_writes_one_folder_and_says_what_comes_next(capsys):
    assert main(["new", "op", "my_op"]) == 0
    assert "cd my_op" in capsys.readouterr().out
    package = ("__init__.py", "samples.py", "workload.py", "kernel.cpp")
    assert {path.as_posix() for path in Path().rglob("*") if path.is_file()} == {
        *(f"my_op/{name}" for name in ("pyproject.toml", "README.md", "tests/test_op.py")),
        *(f"my_op/src/opdeck_my_op/{name}" for name in package),
    }
    Path("plain").mkdir()
    assert Path("my_op").stat().st_mode == Path("plain").stat().st_mode


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(
    ("kind", "name", "cause"),
    [
        *(("op", name, "lowercase ASCII letters") for name in ("my-op", "MyOp", "größe", "2d", "")),
        *(
            ("op", name, "lowercase ASCII letters")
            for name in ("_op", "op_", "a__b", "ab\n", "$name")
        ),
        *(("backend", name, "current folder") for name in ("a/b", "../up", "a\\b", ".")),
        *(("op", name, "2 to 32") for name in ("l", "a" * 33)),
        *(("op", name, "something else") for name in ("op", "name", "kernel", "opdeck")),
        ("backend", "reference", "something else"),
        ("op", "lambda", "keyword"),
        ("op", "norm", "its own op"),
        ("backend", "cuda", "its own backend"),
    ],
)
def test_a_bad_name_is_refused(kind, name, cause, capsys):
    assert main(["new", kind, name]) == 1
    message = capsys.readouterr().err
    assert repr(name) in message and cause in message
    assert not list(Path().iterdir())


def test_an_ops_function_cannot_take_a_name_that_its_module_uses(tmp_path):
    package = write_package("op", "my_op", tmp_path) / "src/opdeck_my_op"
    nodes = list(ast.walk(ast.parse((package / "__init__.py").read_text())))
    used = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    used -= {"x", "y", "alpha", "wide", "call", "grad"}  # these are local
    for name in used | {path.stem for path in package.glob("*.py")}:
        with pytest.raises(ValueError, match="cannot name a new op"):
            write_package("op", name, tmp_path)


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_what_exists_is_left_alone(tmp_path, make):
    make(taken := tmp_path / "acme")
    before = taken.lstat()
    with pytest.raises(FileExistsError, match="already exists"):
        write_package("backend", "acme", tmp_path)
    assert list(tmp_path.rglob("*")) == [taken] and taken.lstat() == before


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_nothing(tmp_path, monkeypatch, error):
    write_text, written = Path.write_text, []

    def write_two_files(path, *args, **kwargs):
        if len(written) == 2:
            raise error
        written.append(write_text(path, *args, **kwargs))

    monkeypatch.setattr(Path, "write_text", write_two_files)
    with pytest.raises(type(error)):
        write_package("op", "my_op", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["op", "backend"])
def test_it_is_clean_by_its_own_lint_rules_and_by_ours(tmp_path, kind):
    for name in ("ab", "z" * 32):
        write_package(kind, name, tmp_path, cuda=True)
    ruff = (sys.executable, "-m", "ruff")
    ours = re.search(r"^select = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    run(*ruff, "check", "--no-cache", "--extend-select", ",".join(json.loads(ours)), cwd=tmp_path)
    run(*ruff, "format", "--no-cache", "--check", cwd=tmp_path)


def test_an_editable_op_passes_its_tests_until_it_is_made_wrong(tmp_path):
    package = write_package("op", "template", tmp_path)  # a keyword of C++
    settings = {"cwd": package, "PYTHONPATH": install_editable(package, tmp_path / "site")}
    settings["OPDECK_CACHE_DIR"] = tmp_path / "cache"
    assert "5 passed" in run(*PYTEST, **settings).stdout

    edit(package / "src/opdeck_template/kernel.cpp", "static_cast<float>(alpha)", "0.3f")
    edit(package / "src/opdeck_template/__init__.py", "grad * call.alpha", "grad")
    done = run(*PYTEST, check=False, OPDECK_CPU_ISA="baseline", **settings)
    assert failed_tests(done) >= {"test_the_kernel_is_in_use", "test_the_gradient"}


def test_a_backend_waits_to_be_asked_for_and_conforms_until_it_is_made_wrong(tmp_path):
    package = write_package("backend", "acme_1", tmp_path)
    site = pip_install(package, tmp_path / "site")
    settings = {"cwd": package, "PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "DS_ACCELERATOR": None}
    settings["OPDECK_CACHE_DIR"] = tmp_path / "cache"
    code = """
    import sys, opdeck
    from opdeck.accelerator import backend_report

    assert "opdeck_acme_1" not in sys.modules
    assert opdeck.get_accelerator().name != "acme_1" and backend_report()["acme_1"].available
    """
    run_python(code, **settings)

    # The rest is the CPU backend's, and the references'.
    done = run(*PYTEST, "-k", "test_backend or test_devices or norm", **settings)
    assert "test_backend.py .." in done.stdout and "operators on acme_1" in done.stdout
    assert re.search(r"^norm +norm +acme_1 +passed .* \d+\.\d+x ", done.stdout, re.MULTILINE)

    edit(site / "opdeck_acme_1/kernels.py", "eps=eps", "eps=1e-5")
    done = run(*PYTEST, "-k", "norm", check=False, **settings)
    assert failed_tests(done) == {"test_a_norm_runs_on_its_kernel", "test_op[norm]"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new op")
    return pip_install(write_package("op", "scaled_add", folder, cuda=True), folder / "site")


USE = """
import sys, pytest, torch, opdeck
from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.checks import ArgumentError

assert "opdeck_scaled_add" not in sys.modules and "scaled_add" in all_ops()
builder = opdeck.get_accelerator().create_op_builder("ScaledAddBuilder")
op = builder.load()
assert op.kernel.name == sys.argv[1] and check_kernel(builder) > 20

x, y = torch.arange(5.0, requires_grad=True), torch.ones(5, requires_grad=True)
result = op.scaled_add(x, y, 2.0)
assert result.tolist() == [2, 3, 4, 5, 6]
result.sum().backward()
assert (x.grad.tolist(), y.grad.tolist()) == ([1] * 5, [2] * 5)
for wrong, cause in ((torch.ones(4), "shape"), (torch.ones(5).half(), "dtype")):
    with pytest.raises(ArgumentError, match=cause):
        op.scaled_add(x, wrong)
assert op.scaled_add(x.detach().double(), y.detach().double()).dtype is torch.float64
if op.kernel.name == "cpp":
    torch.library.opcheck(torch.ops.opdeck_scaled_add.scaled_add, (x.data, y.data, 2.0))
    compiled = torch.compile(op.scaled_add, fullgraph=True, backend="aot_eager")
    assert torch.autograd.grad(compiled(x, y, 3.0).sum(), y)[0].tolist() == [3] * 5

    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    opdeck.init_distributed()
    rows = distribute_tensor(torch.ones(4, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert op.scaled_add(rows, rows).placements == (Shard(0),)
"""


@pytest.mark.parametrize(("mode", "kernel"), [("native", "cpp"), ("reference", "reference")])
def test_a_new_op_is_found_built_and_right(site, mode, kernel):
    run_python(USE, kernel, PYTHONPATH=site, OPDECK_KERNELS=mode)


def test_the_report_lists_a_new_op(site):
    report = run(sys.executable, "-m", "opdeck", "report", "--json", PYTHONPATH=site)
    assert json.loads(report.stdout)["ops"]["scaled_add"]["kernel"] == "cpp"


@needs_nvcc
def test_a_new_ops_cuda_kernel_moves_16_bytes_at_a_time(site, tmp_path):
    command = ("build", "scaled_add", "--target", "cuda:90", "--out", tmp_path)
    run(sys.executable, "-m", "opdeck", *command, PYTHONPATH=site, CUDA_HOME=None)
    (table,) = (path.read_text() for path in tmp_path.glob("resources-*.txt"))
    assert re.search(r"kernel\.cu +\d+ +0 +\d+x128 .* \d+x128", table)
    (ptx,) = (tmp_path / "scaled_add").glob("*.ptx")
    kernels = ptx.read_text().split(".entry ")[1:]
    assert len(kernels) == 3
    for kernel in kernels:
        assert "ld.global.nc.v4" in kernel and "st.global.v4" in kernel


@needs_nvcc
def test_a_new_ops_cuda_library_builds_into_the_cache(site, tmp_path):
    code = """
    import ctypes, os
    from opdeck.op_builder import create_op_builder
    from opdeck.op_builder.build import cache, cuda

    recipe = cuda.recipe(create_op_builder("scaled_add"), cuda.wanted_codes())
    library = recipe.build_into(cache.cache_root())
    assert recipe._existing() == library and b"sm_80" in library.read_bytes()
    # Lazily, since a CPU build of torch lacks the function that gives the current stream.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    handle = libc.dlopen(os.fsencode(library), os.RTLD_LAZY)
    assert handle and ctypes.CDLL("", handle=handle).opdeck_register
    """
    settings = {"TORCH_CUDA_ARCH_LIST": "8.0", "OPDECK_CACHE_DIR": tmp_path, "CUDA_HOME": None}
    run_python(code, PYTHONPATH=site, **settings)


def test_the_manual_shows_a_new_backends_entry_point(tmp_path):
    (shown,) = blocks_tested_by(__file__)
    assert shown.text in (write_package("backend", "nova", tmp_path) / "pyproject.toml").read_text()
