"""Fine-tunes a small published model on whichever device is there, with opdeck's norms and Adam.

python examples/finetune.py
python examples/finetune.py --text book.txt --steps 200 --bf16 --save tuned
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opdeck

TEXT = (
    "The harbour at Velmora keeps three lights. The green light marks the deep channel, the amber "
    "light marks the sandbar, and the white light is lit only when the ferry from Ostry is late. "
    "The keeper, Ilsa Brandt, trims all three at dusk and writes the height of the tide in a blue "
    "book. When fog comes in from the east she rings the bell twice a minute until the last boat "
    "is home. Nobody in Velmora locks a door before the bell has stopped."
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a file to learn from (default: one paragraph)")
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4, help="the initial learning rate")
    parser.add_argument("--bf16", action="store_true", help="bf16 weights, compensated updates")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if options.text and not options.text.is_file():
        parser.error(f"--text: {options.text} is not a file")
    if options.save and options.save.is_file():
        parser.error(f"--save: {options.save} is a file, and not a folder")
    return options


def main() -> None:
    options = parse_arguments()
    accelerator = opdeck.get_accelerator()
    device = accelerator.current_device_name()
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else TEXT
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and --length is {options.length}")
    sequences = tokens.unfold(0, options.length, 1)

    def batch() -> torch.Tensor:
        return sequences[torch.randint(len(sequences), (options.batch,))].to(device)

    dtype = torch.bfloat16 if options.bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    opdeck.inject_model(model)
    norms = sum(isinstance(m, (opdeck.nn.LayerNorm, opdeck.nn.RMSNorm)) for m in model.modules())
    kernels = {op: accelerator.create_op_builder(op).kernel().name for op in ("norm", "adam")}
    print(f"device: {device}, injected norms: {norms}, kernels: {kernels}")

    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = opdeck.optim.FusedAdamW(groups, options.lr, compensated=options.bf16)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)

    sample = batch()

    @torch.no_grad()
    def sample_loss() -> float:
        return model.eval()(sample, labels=sample).loss.item()

    before, start = sample_loss(), time.perf_counter()
    model.train()
    for step in range(1, options.steps + 1):
        inputs = batch()
        loss = model(inputs, labels=inputs).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % max(1, options.steps // 10) == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    accelerator.synchronize()
    seconds = time.perf_counter() - start
    print(f"loss on a sample of the text: {before:.3f} -> {sample_loss():.3f}, in {seconds:.1f} s")

    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
