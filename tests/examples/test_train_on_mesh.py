"""examples/train_on_mesh.py, under torchrun."""

import re
import socket
import sys

import pytest
import transformers
from support import ROOT, run


def losses(ranks, *options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = (sys.executable, "-m", "torch.distributed.run", "--master-port", port)
    command = (*launcher, "--nproc-per-node", ranks, ROOT / "examples/train_on_mesh.py", *options)
    shown = run(*command, "--steps", 4, "--lr", 3e-3, GLOO_SOCKET_IFNAME="lo").stdout
    return {
        int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", shown)
    }


def test_it_stops_on_two_ranks_and_resumes_on_four(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "start")
    model = ("--model", tmp_path / "start")
    expected = losses(1, tmp_path / "alone", *model, "--tp", 1)
    first = losses(2, tmp_path / "tuned", *model, "--stop-after", 2)
    second = losses(4, tmp_path / "tuned", *model)
    assert (list(first), list(second)) == ([1, 2], [3, 4])
    assert first | second == pytest.approx(expected, abs=2e-4) and expected[4] < expected[1]
    tuned, alone = (
        transformers.AutoModel.from_pretrained(tmp_path / name) for name in ("tuned", "alone")
    )
    assert tuned.norm.weight.tolist() == pytest.approx(alone.norm.weight.tolist(), abs=1e-4)
