"""Trains a small GPT on CUDA. It is what tests/port gives to `opdeck port --fix`.

python train_gpt.py --dtype float16
torchrun --standalone --nproc_per_node=2 train_gpt.py
"""

import argparse
import inspect
import json
import math
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn as nn
from torch.cuda import nvtx
from torch.cuda.amp import GradScaler
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda", help="cuda, cuda:0, cuda:1 and so on")
parser.add_argument("--backend", default="nccl")
parser.add_argument("--dtype", default=None)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="out")
args = parser.parse_args()

vocab_size, block_size, width, heads, batch_size, accumulation = 16, 8, 32, 2, 8, 2

assert torch.cuda.is_available(), "this script needs a GPU"
device = args.device
dtype = args.dtype or (
    "bfloat16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else "float16"
)
ddp = int(os.environ.get("RANK", -1)) != -1
if ddp:
    dist.init_process_group(backend=args.backend)
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    device = f"cuda:{local_rank}"
    torch.cuda.set_device(device)
else:
    rank = local_rank = 0

torch.manual_seed(1337 + rank)
torch.cuda.manual_seed(1337 + rank)
torch.backends.cuda.matmul.allow_tf32 = True  # on Ampere and later
torch.backends.cudnn.allow_tf32 = True
device_type = "cuda" if "cuda" in device else "cpu"  # for torch.autocast
ptdtype = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[dtype]
ctx = nullcontext() if dtype == "float32" else torch.amp.autocast("cuda", dtype=ptdtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = self.c_attn(self.ln_1(x)).view(B, T, 3, heads, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).reshape(B, T, C))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, width), nn.Embedding(block_size, width)
        self.block, self.ln_f = Block(), nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, idx, targets):
        pos = torch.arange(idx.size(1), device="cuda")
        logits = self.lm_head(self.ln_f(self.block(self.wte(idx) + self.wpe(pos))))
        return F.cross_entropy(logits.view(-1, vocab_size), targets.view(-1))


data = torch.arange(1000) * 5 % vocab_size
copy_stream = torch.cuda.Stream()


def get_batch():
    starts = torch.randint(len(data) - block_size - 1, (batch_size,))
    x = torch.stack([data[i : i + block_size] for i in starts])
    y = torch.stack([data[i + 1 : i + 1 + block_size] for i in starts])
    with torch.cuda.stream(copy_stream):
        if device_type == "cuda":
            # pinned, so that the copy to the GPU can overlap the step
            x = x.pin_memory().to(device, non_blocking=True)
            y = y.pin_memory().cuda(non_blocking=True)
        else:
            x, y = x.to(device), y.to(device)
    torch.cuda.current_stream().wait_stream(copy_stream)
    x.record_stream(torch.cuda.current_stream())
    y.record_stream(torch.cuda.current_stream())
    return x, y


model = raw_model = GPT().cuda()
fused_available = "fused" in inspect.signature(torch.optim.AdamW).parameters
use_fused = fused_available and device_type == "cuda"
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2, betas=(0.9, 0.95), fused=use_fused)
scaler = GradScaler(init_scale=1024, enabled=(dtype == "float16"))
if ddp:
    model = DDP(model, device_ids=[local_rank], output_device=local_rank)

torch.cuda.reset_peak_memory_stats(device=device)
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
losses = torch.zeros(args.steps, pin_memory=True)
for step in range(args.steps):
    for group in optimizer.param_groups:
        group["lr"] = 1e-2 * (1 + math.cos(math.pi * step / args.steps))
    for micro_step in range(accumulation):
        if ddp:
            model.require_backward_grad_sync = micro_step == accumulation - 1
        X, Y = get_batch()
        nvtx.range_push("forward")
        with ctx:
            loss = model(X, Y)
        nvtx.range_pop()
        with nvtx.range("backward"):
            scaler.scale(loss / accumulation).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    losses[step].copy_(loss.detach(), non_blocking=True)
end.record()
if torch.cuda.is_available():
    torch.cuda.synchronize()

os.makedirs(args.out, exist_ok=True)
with open(os.path.join(args.out, f"rank{rank}.json"), "w") as file:
    report = {
        "gpu": torch.cuda.get_device_name(),
        "weights_on": str(raw_model.lm_head.weight.device),
        "checksum": sum(p.sum().item() for p in raw_model.parameters()),
        "losses": losses.tolist(),
        "scale": scaler.get_scale(),
        "ms": start.elapsed_time(end),
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "total_bytes": torch.cuda.get_device_properties(device).total_memory,
    }
    json.dump(report, file)
torch.cuda.empty_cache()
if ddp:
    dist.destroy_process_group()
