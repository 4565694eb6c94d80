"""examples/custom_op, installed as a user would install it."""

import json
import re
import shutil
import sys

import pytest
from support import install_example, run, run_python

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install_example("custom_op", tmp_path_factory.mktemp("custom op"))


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
    torch.library.opcheck(torch.ops.opdeck_example.scaled_add.default, (x.data, y.data, 2.0))
    compiled = torch.compile(op.scaled_add, fullgraph=True, backend="aot_eager")
    assert torch.autograd.grad(compiled(x, y, 3.0).sum(), y)[0].tolist() == [3] * 5

    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    opdeck.init_distributed()
    rows = distribute_tensor(torch.ones(4, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert op.scaled_add(rows, rows).placements == (Shard(0),)
"""


@pytest.mark.parametrize(("mode", "kernel"), [("native", "cpp"), ("reference", "reference")])
def test_it_is_found_built_and_right(site, mode, kernel):
    run_python(USE, kernel, PYTHONPATH=site, OPDECK_KERNELS=mode)


def test_the_report_lists_it(site):
    report = run(sys.executable, "-m", "opdeck", "report", "--json", PYTHONPATH=site)
    assert json.loads(report.stdout)["ops"]["scaled_add"]["kernel"] == "cpp"


@needs_nvcc
def test_its_cuda_kernel_moves_16_bytes_at_a_time(site, tmp_path):
    command = ("build", "scaled_add", "--target", "cuda:90", "--out", tmp_path)
    table = run(sys.executable, "-m", "opdeck", *command, PYTHONPATH=site, CUDA_HOME=None).stdout
    assert re.search(r"kernel\.cu +\d+ +0 +\d+x128 .* \d+x128", table)
    (ptx,) = (tmp_path / "scaled_add").glob("*.ptx")
    kernels = ptx.read_text().split(".entry ")[1:]
    assert len(kernels) == 3
    for kernel in kernels:
        assert "ld.global.nc.v4" in kernel and "st.global.v4" in kernel


@needs_nvcc
def test_its_cuda_library_builds_into_the_cache(site, tmp_path):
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
