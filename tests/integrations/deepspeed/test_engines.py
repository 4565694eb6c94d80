"""Unmodified DeepSpeed trains and serves on two ranks under plain torchrun."""

import json
import sys
from pathlib import Path

import pytest
from support import run

EXACT = {
    "stage 1": "FusedAdam",
    "stage 2": "FusedAdam",
    "stage 3": "FusedAdam",
    "stage 2, offload": "DeepSpeedCPUAdam",
    "stage 3, offload": "DeepSpeedCPUAdam",
    "FusedAdamW": "FusedAdamW",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    script = Path(__file__).with_name("two_ranks.py")
    run(*torchrun, *local, script, folder, TORCH_EXTENSIONS_DIR=folder / "extensions")
    assert not list(folder.glob("extensions/*"))
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def results(ranks, name):
    for rank in ranks:
        assert "failure" not in rank[name], rank[name]["failure"]
        yield rank[name]


@pytest.mark.parametrize(("name", "optimizer"), EXACT.items())
def test_zero_trains_to_the_loss_of_torch_on_our_kernel(ranks, name, optimizer):
    expected = ranks[0]["torch"]
    assert expected[-1] < expected[0] / 3
    for result in results(ranks, name):
        assert result["losses"] == pytest.approx(expected, rel=1e-4)
        assert result["optimizer"] == optimizer
        assert "opdeck::adam_" in result["operators"]


@pytest.mark.parametrize("name", EXACT)
def test_a_checkpoint_resumes_exactly(ranks, name):
    for result in results(ranks, name):
        assert result["resumed"] == result["losses"][4:]


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("bf16, offload", "adam_"),
        ("quantized weights", "encode"),
        ("quantized gradients", "encode"),
    ],
)
def test_lossy_settings_stay_close(ranks, name, operator):
    # Four-bit gradients lose a sixteenth of each group's range, and 16-bit weights much less.
    tolerance = 0.25 if "gradients" in name else 0.05
    for result in results(ranks, name):
        assert result["losses"] == pytest.approx(ranks[0]["torch"], rel=tolerance)
        assert f"opdeck::{operator}" in result["operators"]


def test_init_inference_with_an_injection_policy(ranks):
    for result in results(ranks, "inference"):
        assert result["split"] == [128, 128]
        assert result["error"] < 1e-4


def test_deepspeed_compiled_nothing(ranks):
    assert [(rank["compiled"], rank["kernel"]) for rank in ranks] == [([], "cpp")] * 2
