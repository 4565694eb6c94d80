"""Run by `opdeck deepspeed` for test_features.py. It knows nothing of opdeck."""

import argparse
import contextlib
import functools
import json
import traceback
from pathlib import Path
from unittest import mock

import cpuinfo
import deepspeed
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--folder", type=Path)
parser.add_argument("runs", nargs="+")
options = parser.parse_args()

HALF = {"bf16": {"enabled": True}}
ON_CPU = {"offload_optimizer": {"device": "cpu"}}
DISK = {"device": "nvme", "nvme_path": str(options.folder / "swap"), "buffer_count": 6}
ON_DISK = {"stage": 3, "offload_optimizer": DISK, "sub_group_size": 100_000}
QUANTIZED = {"stage": 3, "zero_quantized_weights": True, "zero_quantized_gradients": True}
LOCO = {"zeropp_loco_param": {"err_beta": 0.8, "reset_T": 1024}}
LION = {"type": "Lion", "params": {"lr": 1e-3, "weight_decay": 0.1}}
RUNS = {
    "memory": ({"stage": 3}, {}),
    "optimizer on disk": (ON_DISK, {}),
    "both on disk": (
        {**ON_DISK, "offload_param": {**DISK, "buffer_size": 700_000, "max_in_cpu": 0}},
        {},
    ),
    "pipelined": (
        {**ON_DISK, "offload_optimizer": {**DISK, "pipeline_read": True, "pipeline_write": True}},
        {},
    ),
    "lion": ({"stage": 2}, {"optimizer": LION}),
    "lion, offload": ({"stage": 2, **ON_CPU}, {"optimizer": LION}),
    "lamb": ({"stage": 0}, {"optimizer": {"type": "Lamb", "params": {"lr": 0.05}}}),
    "adagrad": ({"stage": 2, **ON_CPU}, {"optimizer": {"type": "Adagrad", "params": {"lr": 2e-3}}}),
    "integers": (QUANTIZED, HALF),
    "floats": (QUANTIZED, HALF),
    "loco": ({**QUANTIZED, **LOCO}, HALF),
    "loco floats": ({**QUANTIZED, **LOCO}, HALF),
}


def train(zero, config):
    torch.manual_seed(0)
    sizes = (64, 1024), (1024, 640), (640, 64)  # DeepSpeed keeps less than 1 MiB in memory
    model = torch.nn.Sequential(*(m for s in sizes for m in (torch.nn.Linear(*s), torch.nn.Tanh())))
    small = {"reduce_bucket_size": 700_000, "allgather_bucket_size": 700_000}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {**small, "stage3_param_persistence_threshold": 0, **zero},
        **config,
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    x = torch.randn(2, 8, 64)[dist.get_rank()].to(engine.device, next(model.parameters()).dtype)
    losses = []
    for step in range(6):
        with torch.profiler.profile() if step == 5 else contextlib.nullcontext() as profile:
            engine.backward(loss := (engine(x) - x.sin()).float().square().mean())
            engine.step()
        losses.append(loss.item())
    ran = {event.name for event in profile.events() if event.name.startswith("opdeck::")}
    swapped = sum(file.stat().st_size for file in options.folder.glob("swap/**/*.swp"))
    engine.destroy()
    return {"losses": losses, "operators": sorted(ran), "swapped": swapped}


def summed():
    x = torch.full((5,), dist.get_rank() + 1.0)
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    with torch.profiler.profile() as profile:
        deepspeed.comm.inference_all_reduce(both := x.clone())
    deepspeed.comm.inference_all_reduce(own := x.clone(), group=alone)
    deepspeed.comm.inference_all_reduce(most := x.clone(), op=deepspeed.comm.ReduceOp.MAX)
    results = both, torch.ops.deepspeed.inference_all_reduce(x), own, most
    return {
        "values": [y[0].item() for y in results],
        "operators": [e.name for e in profile.events()],
    }


def run(name):
    if name == "sum":
        return summed()
    if "floats" in name:
        import opdeck

        opdeck.integrations.deepspeed.install(codes="float")
    # DeepSpeed quantizes gradients only between nodes.
    with mock.patch.object(deepspeed.get_accelerator(), "device_count", return_value=1):
        return train(*RUNS[name])


cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # a second for each optimizer
deepspeed.init_distributed()
results = {"device": deepspeed.get_accelerator().device_name(), "version": deepspeed.__version__}
for name in options.runs:
    try:
        results[name] = run(name)
    except Exception:
        results[name] = {"failure": traceback.format_exc()}
(options.folder / f"rank{options.local_rank}.json").write_text(json.dumps(results))
