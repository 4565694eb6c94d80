"""Run by torchrun for test_engines.py: DeepSpeed's engines, with what they did saved as JSON."""

import copy
import functools
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch

import opdeck

opdeck.integrations.deepspeed.install()

import cpuinfo  # noqa: E402
import deepspeed  # noqa: E402
import torch.utils.cpp_extension  # noqa: E402

FOLDER = Path(sys.argv[1])
STEPS, SAVED_AFTER, BATCH = 8, 4, 4
ADAMW = {"lr": 0.02, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.1}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
ZERO = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3},
    "stage 2, offload": {"stage": 2, **OFFLOAD},
    "stage 3, offload": {"stage": 3, **OFFLOAD},
}
compiled = []


def refuse_to_compile(name, *args, **kwargs):
    compiled.append(str(name))
    raise RuntimeError(f"DeepSpeed tried to compile {name}")


def new_model(seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(16, 64), opdeck.nn.LayerNorm(64), torch.nn.GELU()
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, 16))


def loss_of(model, step, rows=slice(None), dtype=torch.float32):
    x = torch.randn(2 * BATCH, 16, generator=torch.Generator().manual_seed(step % 2))[rows]
    return (model(x.to(dtype)).float() - x.sin()).square().mean()


def plain_losses():
    model, losses = new_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(STEPS):
        losses.append(loss_of(model, step))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def new_engine(zero, seed=0, optimizer=None, **config):
    model = new_model(seed)
    config |= {"train_micro_batch_size_per_gpu": BATCH, "gradient_clipping": 0.0}
    # The default buckets take gigabytes, and stage 3 would not split parameters this small.
    small = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    config["zero_optimization"] = {**small, "stage3_param_persistence_threshold": 0, **zero}
    if optimizer:
        optimizer = optimizer(model.parameters(), **ADAMW)
    else:
        config["optimizer"] = {"type": "AdamW", "params": ADAMW}
    return deepspeed.initialize(
        model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config
    )[0]


def train(engine, steps):
    rank, losses = torch.distributed.get_rank(), []
    dtype = next(engine.parameters()).dtype
    for step in steps:
        loss = loss_of(engine, step, slice(rank * BATCH, (rank + 1) * BATCH), dtype)
        engine.backward(loss)
        engine.step()
        torch.distributed.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / 2)
    return losses


def training(zero, resume=True, **options):
    engine = new_engine(zero, **options)
    losses = train(engine, range(SAVED_AFTER))
    if resume:
        engine.save_checkpoint(FOLDER / "checkpoint", "latest_run")
    with torch.profiler.profile() as profile:
        losses += train(engine, [SAVED_AFTER])
    losses += train(engine, range(SAVED_AFTER + 1, STEPS))
    operators = {event.name for event in profile.events() if event.name.startswith("opdeck::")}
    result = {"losses": losses, "operators": sorted(operators)}
    result["optimizer"] = type(engine.basic_optimizer).__name__
    engine.destroy()
    if resume:
        engine = new_engine(zero, seed=1, **options)
        engine.load_checkpoint(FOLDER / "checkpoint", "latest_run")
        result["resumed"] = train(engine, range(SAVED_AFTER, STEPS))
        engine.destroy()
    return result


def as_two_nodes(zero, **options):
    """DeepSpeed quantizes gradients only between nodes."""
    with mock.patch.object(opdeck.get_accelerator(), "device_count", return_value=1):
        return training(zero, **options)


def inference():
    from transformers import T5Config, T5ForConditionalGeneration
    from transformers.models.t5.modeling_t5 import T5Block

    torch.manual_seed(0)
    sizes = {"d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    model = T5ForConditionalGeneration(T5Config(vocab_size=64, **sizes)).eval()
    inputs = {key: torch.randint(64, (2, 5)) for key in ("input_ids", "decoder_input_ids")}
    policy = {T5Block: ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")}
    engine = deepspeed.init_inference(
        copy.deepcopy(model),
        tensor_parallel={"tp_size": 2},
        dtype=torch.float32,
        injection_policy=policy,
    )
    with torch.no_grad():
        error = (engine(**inputs).logits - model(**inputs).logits).abs().max()
    split = engine.module.encoder.block[0].layer[1].DenseReluDense.wo.weight
    return {"error": error.item(), "split": list(split.shape)}


def main():
    torch.utils.cpp_extension.load = deepspeed.ops.op_builder.OpBuilder.jit_load = refuse_to_compile
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # a second for each optimizer
    deepspeed.init_distributed()
    runs = {name: functools.partial(training, zero) for name, zero in ZERO.items()}
    runs["FusedAdamW"] = lambda: training(ZERO["stage 2"], optimizer=opdeck.optim.FusedAdamW)
    half = {"resume": False, "bf16": {"enabled": True}}
    runs["bf16, offload"] = lambda: training(ZERO["stage 3, offload"], **half)
    runs["quantized weights"] = lambda: training(
        {"stage": 3, "zero_quantized_weights": True}, **half
    )
    runs["quantized gradients"] = lambda: as_two_nodes(
        {"stage": 3, "zero_quantized_gradients": True}, **half
    )
    runs["inference"] = inference
    results = {"torch": plain_losses(), "compiled": compiled}
    for name, run in runs.items():
        try:
            results[name] = run()
        except Exception:
            results[name] = {"failure": traceback.format_exc()}
    builder = deepspeed.get_accelerator().create_op_builder("FusedAdamBuilder")
    results["kernel"] = builder.load().kernel.name
    (FOLDER / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


main()
