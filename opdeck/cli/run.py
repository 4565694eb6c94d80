"""Run a Hugging Face model on opdeck's kernels, beside the stock model."""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import opdeck
from opdeck._utils.settings import setting
from opdeck.accelerator import Accelerator
from opdeck.accelerator.selection import VARIABLE
from opdeck.bench.report import duration
from opdeck.bench.tasks import FILL_MASK, Task, progress_on_a_terminal, weight_bytes
from opdeck.inject import execution_path
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.peft.loading import with_adapter
from opdeck.integrations.transformers.pretrained import load_source
from opdeck.op_builder import OpBuilder, all_ops
from opdeck.op_builder.contract.kernel import REFERENCE
from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.dispatch import kernels_in_use, routed_kernel
from opdeck.ops.linear import LinearBuilder
from opdeck.ops.norm import NormBuilder
from opdeck.parallel.parallelize import ParallelConfig

from .arguments import adapter_source, model_source, positive_int
from .prompt import Prompt, add_sampling_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A count and no time limit, so that every rank runs the same number.
_ROUNDS = 3
_MOST_TRIAL_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("prompt", help="for a fill-mask model, with <mask> or [MASK] in it")
    parser.add_argument("--quantize", choices=MODES)
    parser.add_argument("--max-new-tokens", type=positive_int, default=32, metavar="N")
    parser.add_argument("--raw", action="store_true", help="skip the model's chat template")
    parser.add_argument("--adapter", metavar="FOLDER", help="a peft adapter, which stays unmerged")
    parser.add_argument(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="may be repeated"
    )
    add_sampling_arguments(parser)


def run(options: argparse.Namespace) -> int:
    source = model_source(options.model)
    adapter = None if options.adapter is None else adapter_source(options.adapter)
    accelerator = opdeck.get_accelerator()
    ranks = int(os.environ.get("WORLD_SIZE") or 1)
    if ranks > 1:
        opdeck.init_distributed()
    task = Task(source)
    has_own_tokenizer = adapter is not None and task.take_tokenizer(adapter)
    has_stock = not (task.opened.file or task.opened.is_quantized())
    op = NormBuilder if has_stock and not options.quantize else LinearBuilder
    is_race = ranks == 1 and not setting(VARIABLE) and _only_the_cpu_has_kernel(op, accelerator)
    device = "cpu" if is_race else accelerator.current_device_name()
    prompt = Prompt.from_options(task, options).to(device)

    if not has_stock:
        with progress_on_a_terminal():
            parallel = ParallelConfig(tp_size=ranks)
            model = load_source(task.opened, options.quantize, parallel=parallel)
        models = [(with_adapter(model, adapter) if adapter else model).to(device)]
    else:
        stock = task.load_stock()
        if has_own_tokenizer and len(task.tokenizer) > stock.get_input_embeddings().num_embeddings:
            stock.resize_token_embeddings(len(task.tokenizer), mean_resizing=False)
        # Before quantizing, since an adapter may bring its own embeddings.
        stock = (with_adapter(stock, adapter) if adapter else stock).to(device)
        model = opdeck.inject_model(copy.deepcopy(stock), quantize=options.quantize, tp_size=ranks)
        models = [model, stock]
    why = ""
    if is_race:
        tokens = min(options.max_new_tokens, _MOST_TRIAL_TOKENS)
        device, why = _race(prompt, models[0], tokens, accelerator)
        models, prompt = [model.to(device) for model in models], prompt.to(device)
    answers = [prompt.answer(model, options.max_new_tokens) for model in models]
    kernels = kernels_in_use(all_ops(target_for(prompt.ids.device.type)).values())

    lines = {
        "model": f"{source} ({task.kind}, {options.quantize or 'as stored'})",
        **({"adapter": adapter} if adapter else {}),
        "device": f"{device}, {torch.get_num_threads()} threads" + f", {ranks} ranks" * (ranks > 1),
        **({"choice": why} if why else {}),
        "kernels": ", ".join(f"{op}: {kernel}" for op, kernel in kernels.items()) or "none",
        "path": execution_path(models[0]),
        "output": prompt.text(answers[0]),
    }
    if len(models) > 1:
        lines |= _agreement(prompt, models, answers)
    lines["speed"] = _speed(prompt, models, len(answers[0]))
    sizes = [weight_bytes(model) for model in models]
    lines["size"] = " against ".join(f"{size / 1e6:.1f} MB" for size in sizes)
    if len(models) > 1:
        lines["size"] += f" stock ({sizes[0] / sizes[1]:.0%}{' on this rank' * (ranks > 1)})"
    if ranks == 1 or torch.distributed.get_rank() == 0:
        for name, value in lines.items():
            print(f"{name + ':':<11}{_printable(value)}")
    if ranks > 1:
        torch.distributed.destroy_process_group()
    return 0


def _only_the_cpu_has_kernel(op: type[OpBuilder], accelerator: Accelerator) -> bool:
    if accelerator.device_type == "cpu":
        return False
    is_on_reference = routed_kernel(op, accelerator.device_type).name == REFERENCE
    return is_on_reference and routed_kernel(op, "cpu").name != REFERENCE


def _race(
    prompt: Prompt, model: PreTrainedModel, tokens: int, accelerator: Accelerator
) -> tuple[str, str]:
    """The faster of the CPU and the accelerator's device, and a line that says why."""
    names = {"cpu": "cpu", accelerator.current_device_name(): accelerator.name}
    seconds = {}
    for device in names:
        model, prompt = model.to(device), prompt.to(device)
        prompt.answer(model, tokens, exactly=True).cpu()  # this builds and captures
        (seconds[device],) = _seconds(prompt, [model], tokens)
    winner, loser = sorted(seconds, key=seconds.__getitem__)
    rates = " against ".join(
        f"{_rate(prompt.task, seconds[d], tokens)} on {d}" for d in (winner, loser)
    )
    return winner, f"{rates}; {VARIABLE}={names[loser]} takes the other"


def _agreement(
    prompt: Prompt, models: list[PreTrainedModel], answers: list[Tensor]
) -> dict[str, str]:
    ours, stock = (prompt.logits(model, answers[1]) for model in models)
    same = int((ours.argmax(-1) == stock.argmax(-1)).sum())
    identical = torch.equal(*answers)
    return {
        "stock": "the same output" if identical else prompt.text(answers[1]),
        "agreement": f"the same best token at {same} of {len(stock)} positions; "
        f"logits within {float((ours - stock).abs().max()):.2g}",
    }


def _speed(prompt: Prompt, models: list[PreTrainedModel], tokens: int) -> str:
    seconds = _seconds(prompt, models, tokens)
    ratio = f" stock ({seconds[1] / seconds[0]:.2f}×)" if len(models) > 1 else ""
    return " against ".join(_rate(prompt.task, each, tokens) for each in seconds) + ratio


def _seconds(prompt: Prompt, models: list[PreTrainedModel], tokens: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in models]
    for _ in range(1 if prompt.images else _ROUNDS):  # a CPU may take many seconds for an image
        for model, times in zip(models, samples, strict=True):
            start = time.perf_counter()
            prompt.answer(model, tokens, exactly=True).cpu()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def _rate(task: Task, seconds: float, tokens: int) -> str:
    if task.kind == FILL_MASK:
        return f"{duration(seconds)} a pass"
    return f"{tokens / seconds:.1f} tokens/s"


def _printable(text: str) -> str:
    """A model's output must not drive the terminal, or pass for another line of the report."""
    escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text.strip())
    return escaped.replace("\n", "\n" + " " * 11)
