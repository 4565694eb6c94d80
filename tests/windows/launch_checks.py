"""A tensor-parallel model on two ranks that find each other by address. Run it on Windows."""

import socket
import subprocess
import sys

from support import environment

PROGRAM = """
import torch, opdeck
from opdeck.ops.all_reduce.channel import channel_of
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 30), nn.Linear(30, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())

opdeck.init_distributed()
torch.manual_seed(0)
model, x = nn.Sequential(Block(), Block()).eval(), torch.randn(3, 8)
expected = model(x)
opdeck.inject_model(model, injection_policy={Block: "down"}, tp_size=2)
torch.testing.assert_close(model(x), expected)
print(model[0].up.out_features, channel_of(torch.distributed.group.WORLD) is not None)
"""


def test_two_ranks_shard_a_model_and_share_memory():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1]}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM],
            env=environment(RANK=rank, WORLD_SIZE=2, **address),
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.communicate()[0].split() for rank in ranks] == [[b"15", b"True"]] * 2
        assert [rank.returncode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
