"""Whole programs: a CUDA training script runs after --fix, and libraries' files survive it."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from manual import blocks_of, blocks_tested_by, files_of
from support import ROOT, run, run_python

from opdeck.port.rewriting import port

SCRIPT = Path(__file__).with_name("train_gpt.py")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    ported = port(SCRIPT.read_bytes(), fix=True)
    # A choice made for CUDA alone, which the script runs without.
    assert [finding.code for finding in ported.findings] == ['device_type == "cuda"']
    path = tmp_path_factory.mktemp("ported") / SCRIPT.name
    path.write_bytes(ported.data)
    return path


@pytest.mark.parametrize(
    "backend, ranks, dtype",
    [("cpu", 1, "float16"), ("sim", 1, ""), ("cpu", 2, ""), ("sim", 2, "float16")],
)
def test_the_script_trains_after_fix_alone(script, tmp_path, backend, ranks, dtype):
    if backend == "sim" and torch.__version__ < "2.10":
        pytest.skip("sim needs torch 2.10")
    torchrun = ("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}")
    options = ("--out", tmp_path, "--dtype", dtype)
    run(sys.executable, *(torchrun if ranks > 1 else ()), script, *options, DS_ACCELERATOR=backend)
    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    for rank, report in enumerate(reports):
        assert report["weights_on"] == ("cpu" if backend == "cpu" else f"sim:{rank}")
        assert report["losses"][-1] < report["losses"][0] / 10
        assert report["scale"] == (1024 if dtype == "float16" else 1)
        assert report["ms"] > 0
        assert 0 < report["peak_bytes"] < report["total_bytes"]
    assert len({report["checksum"] for report in reports}) == 1  # the ranks kept in step
    assert len({tuple(report["losses"]) for report in reports}) == ranks  # on their own batches


def test_a_device_block_and_a_graph_do_on_sim_what_they_do_on_cuda():
    if torch.__version__ < "2.10":
        pytest.skip("sim needs torch 2.10")
    code = b"""
import torch
with torch.cuda.device(1):
    assert torch.cuda.current_device() == 1
    assert torch.ones(1).cuda().device.index == 1
assert torch.cuda.current_device() == 0
count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    count += 1
graph.replay()
graph.replay()
print(count.item(), count.device)
"""
    ported = port(code, fix=True)
    assert ported.findings == []
    assert run_python(ported.data.decode(), DS_ACCELERATOR="sim").stdout == "2.0 sim:0\n"


MNIST = b"""
import torch
use_cuda = torch.cuda.is_available()
if use_cuda:
    device = torch.device("cuda")
elif torch.backends.mps.is_available():
    device = torch.device("mps")
else:
    device = torch.device("cpu")
options = {"batch_size": 1}
if use_cuda:
    cuda_options = {"batch_size": 2, "pin_memory": True}
    options.update(cuda_options)
batch = next(iter(torch.utils.data.DataLoader(torch.ones(4, 3), **options)))
scaler = torch.cuda.amp.GradScaler(enabled=use_cuda)
with torch.cuda.amp.autocast(enabled=use_cuda):
    y = torch.nn.Linear(3, 3).to(device)(batch.to(device))
print(y.device, len(y), y.dtype, scaler.is_enabled())
"""


@pytest.mark.parametrize(
    "backend, output", [("cpu", "cpu 1 torch.float32 False"), ("sim", "sim:0 2 torch.float16 True")]
)
def test_a_script_with_a_path_for_the_cpu_keeps_it(backend, output):
    if backend == "sim" and torch.__version__ < "2.10":
        pytest.skip("sim needs torch 2.10")
    if backend == "cpu" and torch.backends.mps.is_available():
        pytest.skip("the script's own path takes mps")
    ported = port(MNIST, fix=True)
    assert ported.findings == []
    assert run_python(ported.data.decode(), DS_ACCELERATOR=backend).stdout == f"{output}\n"


@pytest.mark.parametrize("library", ["transformers", "accelerate", "deepspeed"])
def test_a_librarys_files_compile_after_fix_and_then_stay(library):
    if (spec := find_spec(library)) is None:
        pytest.skip(f"{library} is not installed")
    files = (path.read_bytes() for path in Path(spec.origin).parent.rglob("*.py"))
    changed = 0
    # The smallest files that have a use, until three have been rewritten.
    for data in sorted(
        (d for d in files if re.search(rb"torch\.cuda\.|nccl|device_ids", d)), key=len
    ):
        ported = port(data, fix=True)
        compile(ported.data, library, "exec")
        assert ported.data.count(b"#") == data.count(b"#")
        if ported.data != data:
            assert port(ported.data, fix=True) == ported._replace(fixed=0)
            changed += 1
        if changed == 3:
            break
    assert changed == 3


def test_the_manuals_examples_are_what_the_command_does(tmp_path):
    page = ROOT / "docs/accelerator/porting.md"
    (after,) = blocks_tested_by(__file__)
    assert port(files_of(page)["train.py"].encode(), fix=True).data.decode() == after.text

    (listing,) = (block.text for block in blocks_of(page) if block.language == "text")
    (tmp_path / "train.py").write_text("import torch\ntorch.nn.DataParallel(model)\n")
    done = run(sys.executable, "-m", "opdeck", "port", "train.py", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (1, listing)
