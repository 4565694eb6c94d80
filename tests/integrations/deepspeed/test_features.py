"""An unedited script under `opdeck deepspeed`: other optimizers, offload to disk and ZeRO++."""

import functools
import json
import socket
import sys
from pathlib import Path

import pytest
from support import aside, run

OPTIMIZERS = {"lion": "lion_", "lion, offload": "lion_", "lamb": "lamb_", "adagrad": "adagrad_"}
ON_DISK = ["optimizer on disk", "both on disk", "pipelined"]
RUNS = {
    "cpu": ["memory", *ON_DISK, *OPTIMIZERS, "sum", "integers", "floats"],
    "sim": ["memory", *ON_DISK, *OPTIMIZERS],
    "older": ["memory", "both on disk", "loco", "loco floats"],
}
both = pytest.mark.parametrize("job", ["cpu", "sim"])


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    @functools.cache
    def launch(job):
        folder = tmp_path_factory.mktemp("a job's folder")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = {"DS_ACCELERATOR": job, "TORCH_EXTENSIONS_DIR": folder / "extensions"}
        if job == "older":
            settings |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": aside("deepspeed")}
        launcher = ("--num_accelerators", 1 if job == "sim" else 2, f"--master_port={port}")
        script = Path(__file__).with_name("unedited_script.py"), "--folder", folder, *RUNS[job]
        run(sys.executable, "-m", "opdeck", "deepspeed", *launcher, *script, **settings)
        assert not list(folder.glob("extensions/*"))
        results = json.loads((folder / "rank0.json").read_text())
        assert results["device"] == settings["DS_ACCELERATOR"]
        assert results["version"].startswith("0.18") == (job == "older")
        return results

    def of(job, name):
        found = launch(job)[name]
        assert "failure" not in found, found["failure"]
        return found

    return of


@both
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_trains_on_our_kernel(result, job, name):
    found = result(job, name)
    assert f"opdeck::{OPTIMIZERS[name]}" in found["operators"]
    assert found["losses"][-1] < found["losses"][0] / 2


@pytest.mark.parametrize(
    ("job", "name"), [(job, name) for job in RUNS for name in ON_DISK if name in RUNS[job]]
)
def test_offload_to_disk_follows_the_loss_in_memory(result, job, name):
    assert result(job, name)["losses"] == pytest.approx(result(job, "memory")["losses"], rel=1e-4)
    assert result(job, name)["swapped"] > 1 << 20


@pytest.mark.parametrize(
    ("job", "name"),
    [("cpu", "integers"), ("cpu", "floats"), ("older", "loco"), ("older", "loco floats")],
)
def test_zero_plus_plus_stays_close(result, job, name):
    found, exact = result(job, name), result(job, "memory")["losses"]
    assert found["losses"] == pytest.approx(exact, abs=0.03 * exact[0])
    assert ("opdeck::encode_floats" in found["operators"]) == ("floats" in name)
    assert ("opdeck::encode" in found["operators"]) != ("floats" in name)


def test_the_inference_sum_keeps_to_its_group_and_reduction(result):
    assert result("cpu", "sum")["values"] == [3, 3, 1, 2]
    assert "opdeck_ranks::shared_sum" in result("cpu", "sum")["operators"]
