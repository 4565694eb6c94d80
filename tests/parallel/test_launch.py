"""Plain torchrun, and a rank that is killed."""

import socket
import subprocess
import sys

import pytest
from support import environment, run

PROGRAM = """
import os, signal, sys, torch, opdeck
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 30), nn.Linear(30, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())

torch.manual_seed(0)
model, x = nn.Sequential(Block(), Block()).eval(), torch.randn(3, 8)
expected = model(x)
opdeck.inject_model(model, injection_policy={Block: "down"}, tp_size=2)
torch.testing.assert_close(model(x), expected)
with open("/proc/self/maps") as maps:
    shared = [line.split()[5][:13] for line in maps if line.split()[1] == "rw-s"]
shared = [name for name in shared if "__KM" not in name]  # some OpenMP runtimes have their own
os.write(1, f"{model[0].up.out_features} {shared};".encode())
if sys.argv[1:] == [os.environ["RANK"]]:
    os.kill(os.getpid(), signal.SIGKILL)
model(x)
"""
# A rank's shard, and all its shared memory: nothing has a name in /dev/shm that could stay behind.
REPORT = "15 ['/memfd:opdeck'];"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(port, *command):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
    return run(*launcher, "--master-port", port, *command, GLOO_SOCKET_IFNAME="lo").stdout


def test_plain_torchrun(program, port):
    assert torchrun(port, program) == REPORT * 2


def test_opdeck_run_under_torchrun(port):
    job = ("google-t5/t5-small", "translate English to German: The house is wonderful.")
    shown = torchrun(port, "-m", "opdeck", "run", *job, "--quantize", "int8")
    assert shown.count("Das Haus ist wunderbar.") == 1
    assert "2 ranks" in shown and "all_reduce: cpp" in shown and "% on this rank" in shown


def test_a_killed_rank_fails_the_other_and_leaves_nothing(program, port):
    """With no launcher to stop the survivor, and a time-out of half an hour."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2}
    ranks = [
        subprocess.Popen(
            [sys.executable, program, "0"],
            env=environment(RANK=rank, GLOO_SOCKET_IFNAME="lo", **place),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        report, errors = ranks[1].communicate(timeout=300)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert ranks[1].returncode == 1 and "rank 0 has exited" in errors
    assert report == REPORT
