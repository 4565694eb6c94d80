"""Fine-tunes a model on a mesh of ranks. Stop it at any time, and the same command resumes.

torchrun --standalone --nproc-per-node 2 examples/train_on_mesh.py tuned
torchrun --standalone --nproc-per-node 4 examples/train_on_mesh.py tuned --text book.txt --steps 200

Each `--tp` ranks hold one replica of the model, and FSDP shards it further over the replicas.
A run may resume on any number of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from finetune import TEXT
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer, GradientCheckpointingLayer

import opdeck
from opdeck.parallel import clip_grad_norm_, load_checkpoint, save_checkpoint


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint and the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: one paragraph)")
    parser.add_argument("--tp", type=int, default=2, help="ranks for each replica of the model")
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps in total")
    parser.add_argument(
        "--save-every", type=int, default=5, metavar="STEPS", help="steps between checkpoints"
    )
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="as if it were interrupted")
    parser.add_argument(
        "--batch", type=int, default=4, help="sequences in a step, over all replicas"
    )
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5, help="the learning rate")
    return parser.parse_args()


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def main():
    options = parse_arguments()
    opdeck.init_distributed()
    accelerator = opdeck.get_accelerator()
    device = accelerator.current_device_name()
    replicas, remainder = divmod(dist.get_world_size(), options.tp)
    if remainder or options.batch % replicas:
        raise SystemExit(
            "--tp must divide the ranks, and the number of replicas must divide --batch"
        )
    mesh = init_device_mesh(
        accelerator.device_type, (replicas, options.tp), mesh_dim_names=("dp", "tp")
    )

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig") if options.text else TEXT
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length")
    windows = tokens.unfold(0, options.length, 1)

    model = opdeck.load_model(options.model, device_mesh=mesh["tp"], loss_parallel=True)
    model.to(device).train()
    if replicas > 1:
        blocks = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh["dp"])
    optimizer = opdeck.optim.FusedAdamW(model.parameters(), lr=options.lr)

    resumed = load_checkpoint(options.folder / "checkpoint", model, optimizer)
    done = resumed["step"] if resumed else 0
    say(f"{replicas} × {options.tp} ranks, starting after step {done}")
    for step in range(done + 1, options.steps + 1):
        torch.manual_seed(step)  # so that a resumed run sees the batches that it would have seen
        batch = windows[torch.randint(len(windows), (options.batch,))]
        ids = batch.chunk(replicas)[mesh["dp"].get_local_rank()].to(device)
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = opdeck.ops.all_reduce_sum(loss.detach(), mesh["dp"].get_group()) / replicas
        say(f"step {step}: loss {mean:.4f}, gradient norm {norm:.2f}")
        if step % options.save_every == 0 or step in (options.steps, options.stop_after):
            save_checkpoint(options.folder / "checkpoint", model, optimizer, {"step": step})
        if step == options.stop_after:
            return say("stopped")

    model.save_pretrained(options.folder)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.folder)
    say(f"saved the whole model in {options.folder}")


if __name__ == "__main__":
    main()
