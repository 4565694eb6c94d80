"""Ranks on two hosts, each host with its own address and process table."""

import sys

import pytest
from support import run
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

# Everything happens inside these, so the machine's own network is neither seen nor changed.
PRIVATE = ("unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child")

TWO_HOSTS = """
set -e
mount -t tmpfs none /run
ip netns add host0
ip netns add host1
ip link add wire netns host0 type veth peer name wire netns host1
for n in 0 1; do
  ip -n host$n address add 192.0.2.1$n/24 dev wire
  ip -n host$n link set wire up
  ip -n host$n link set lo up
done
on_host() {
  n=$1 python=$2
  shift 2
  ip netns exec host$n unshare --pid --fork --mount-proc "$python" -m torch.distributed.run \
    --nnodes 2 --node-rank $n --nproc-per-node $RANKS_ON_A_HOST --master-addr 192.0.2.10 "$@"
}
on_host 1 "$@" &
on_host 0 "$@"
wait $!
"""


def on_two_hosts(ranks, *job):
    if (probe := run(*PRIVATE, "ip", "link", check=False)).returncode:
        pytest.skip(f"this user may not make namespaces: {probe.stderr.strip()}")
    hosts = (*PRIVATE, "--mount-proc", "sh", "-c", TWO_HOSTS, "hosts", sys.executable)
    settings = {"GLOO_SOCKET_IFNAME": "wire", "HF_HUB_OFFLINE": 1, "RANKS_ON_A_HOST": ranks // 2}
    return run(*hosts, *job, **settings).stdout


def test_the_training_benchmark_over_two_hosts(tmp_path):
    """It checks each contender's losses. Its figures show with `-s`."""
    job = ("-m", "opdeck", "bench", "parallel", "--only", "training", "--out", tmp_path)
    print(shown := on_two_hosts(2, *job))
    assert "speed-up over stock" in shown and "speed-up over transformers' tp_plan" in shown


def test_a_model_is_split_over_two_hosts(tmp_path):
    for kind in (AutoTokenizer, AutoModelForSeq2SeqLM):
        kind.from_pretrained("google-t5/t5-small").save_pretrained(tmp_path)
    job = ("-m", "opdeck", "run", tmp_path, "translate English to German: The house is wonderful.")
    shown = on_two_hosts(4, *job)
    assert shown.count("Das Haus ist wunderbar.") == 1
    assert "4 ranks" in shown and "the same output" in shown and "25% on this rank" in shown
    assert float(shown.partition("logits within ")[2].split()[0]) < 1e-3
