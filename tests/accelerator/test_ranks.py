import dataclasses
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support import run, run_python

from opdeck.accelerator import get_accelerator, init_distributed
from opdeck.testing import RankError, run_on_ranks

NO_LAUNCHER = dict.fromkeys(("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"))


@dataclasses.dataclass
class Share:
    value: float


def add_shares(share, scale=1):
    init_distributed()  # the group exists already
    total = torch.tensor([share.value * scale * (dist.get_rank() + 1)])
    dist.all_reduce(total)
    return dist.get_rank(), get_accelerator().current_device(), total, Share(os.getpid())


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise KeyError("only rank one")
        os._exit(7)
    dist.barrier()


def test_ranks_are_processes_and_their_results_come_back_in_order():
    first, second = run_on_ranks(add_shares, 2, Share(1.5), scale=2)
    assert (first[:2], second[:2]) == ((0, 0), (1, 1))
    assert first[2].tolist() == second[2].tolist() == [9.0]
    assert len({first[3].value, second[3].value, os.getpid()}) == 3


def test_a_ranks_exception_is_raised_with_its_traceback():
    with pytest.raises(KeyError, match="only rank one") as raised:
        run_on_ranks(fail_on_rank_one, 2, "raise")
    assert "rank 1 failed" in str(raised.value.__cause__)
    assert "fail_on_rank_one" in str(raised.value.__cause__)


def test_a_rank_that_dies_is_named():
    with pytest.raises(RankError, match="rank 1 died with exit code 7"):
        run_on_ranks(fail_on_rank_one, 2, "die")


def test_ranks_that_hang_are_stopped():
    with pytest.raises(TimeoutError, match=r"ranks \[0\]"):
        run_on_ranks(time.sleep, 1, 1000, timeout=0.2)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="top-level function"):
        run_on_ranks(lambda: 1, 1)
    with pytest.raises(ValueError, match="world_size"):
        run_on_ranks(add_shares, 0)


def test_no_launcher_gives_one_rank_and_needs_no_pytest():
    run_python(
        """
        import sys
        import torch, torch.distributed as dist
        import opdeck.testing
        from opdeck.accelerator import init_distributed
        assert "pytest" not in sys.modules
        init_distributed(timeout=30)
        group = dist.group.WORLD
        init_distributed()
        assert dist.group.WORLD is group
        assert (dist.get_world_size(), dist.get_backend()) == (1, "gloo")
        dist.all_reduce(torch.ones(1))
        """,
        GLOO_SOCKET_IFNAME="lo",
        **NO_LAUNCHER,
    )


def test_plain_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "from opdeck.accelerator import get_accelerator, init_distributed\n"
        "init_distributed(); init_distributed()\n"
        "x = torch.ones(1); dist.all_reduce(x)\n"
        "print(f'device {get_accelerator().current_device()} sum {x.item()};')\n"
    )
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    printed = run(*torchrun, *loopback, script, GLOO_SOCKET_IFNAME="lo").stdout
    assert "device 0 sum 2.0;" in printed and "device 1 sum 2.0;" in printed


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"RANK": "1"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "does not fit"),
        ({"WORLD_SIZE": "two"}, "must be an integer"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_ADDR"),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}, "4 ranks need MASTER_ADDR"),
    ],
)
def test_half_a_launch_is_an_error_and_never_a_lone_rank(monkeypatch, variables, message):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    for name in NO_LAUNCHER:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=message):
        init_distributed()
