"""Run a Hugging Face model on opdeck's kernels, beside the stock model."""

from __future__ import annotations

import argparse
import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import opdeck
from opdeck._utils.argument_types import positive_int
from opdeck._utils.settings import setting
from opdeck.accelerator import Accelerator
from opdeck.accelerator.selection import VARIABLE
from opdeck.inject import execution_path
from opdeck.inject.methods import graphs_of
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.peft.loading import with_adapter
from opdeck.integrations.transformers.pretrained import load_source
from opdeck.integrations.transformers.running.console import progress_on_a_terminal
from opdeck.integrations.transformers.running.task import Task
from opdeck.op_builder import OpBuilder, all_ops
from opdeck.op_builder.contract.kernel import REFERENCE
from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.dispatch import kernels_in_use, routed_kernel
from opdeck.ops.attention.functions import CACHE_TYPES
from opdeck.ops.linear import LinearBuilder
from opdeck.ops.norm import NormBuilder
from opdeck.parallel.parallelize import ParallelConfig
from opdeck.quantization.weight import QuantizedWeight, type_name

from .arguments import adapter_source, model_source
from .comparison import agreement, rate, seconds_per_answer, size, speed
from .prompt import Prompt, add_sampling_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MOST_TRIAL_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("prompt", help="the text; a fill-mask model needs <mask> or [MASK] in it")
    parser.add_argument(
        "--quantize",
        choices=MODES,
        help="the type to quantize float weights to; quantized ones stay as they are (default: all "
        "stay as stored)",
    )
    parser.add_argument(
        "--kv-cache-dtype", choices=CACHE_TYPES, help="the KV cache's type (default: the model's)"
    )
    parser.add_argument(
        "--max-new-tokens",
        type=positive_int,
        default=32,
        metavar="N",
        help="the most tokens to generate (default: %(default)s)",
    )
    parser.add_argument("--raw", action="store_true", help="skip the model's chat template")
    parser.add_argument(
        "--adapter",
        metavar="FOLDER",
        help="a peft adapter's folder or hub name. It stays unmerged, the stock model gets it too, "
        "and a tokenizer that was saved with it is used. Needs the peft extra",
    )
    parser.add_argument(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="an image for a vision-language model; may be repeated. With --raw, the prompt must "
        "hold the model's image token. Needs the vision extra",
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
    tries_both = ranks == 1 and not setting(VARIABLE) and _only_the_cpu_has_kernel(op, accelerator)
    device = "cpu" if tries_both else accelerator.current_device_name()
    prompt = Prompt.from_options(task, options).to(device)

    if has_stock:
        stock = _load_stock(task, adapter, has_own_tokenizer).to(device)
        model = opdeck.inject_model(copy.deepcopy(stock), quantize=options.quantize, tp_size=ranks)
        models = [model, stock]
    else:
        models = [_load_quantized(task, adapter, options.quantize, ranks).to(device)]
    if options.kv_cache_dtype:
        _choose_cache(models[0], options.kv_cache_dtype)
    why = None
    if tries_both:
        tokens = min(options.max_new_tokens, _MOST_TRIAL_TOKENS)
        device, why = _faster_device(prompt, models[0], tokens, accelerator)
        models, prompt = [model.to(device) for model in models], prompt.to(device)
    answers = [prompt.answer(model, options.max_new_tokens) for model in models]
    kernels = kernels_in_use(all_ops(target_for(prompt.ids.device.type)).values())

    of_ranks = f", {ranks} ranks" if ranks > 1 else ""
    lines = {
        "model": f"{source} ({task.kind}, {_weight_types(task, models[0], options.quantize)})",
        "adapter": adapter,
        "cache": options.kv_cache_dtype,
        "device": f"{device}, {torch.get_num_threads()} threads{of_ranks}",
        "choice": why,
        "kernels": ", ".join(f"{op}: {kernel}" for op, kernel in kernels.items()) or "none",
        "path": execution_path(models[0]),
        "output": prompt.text(answers[0]),
    }
    if has_stock:
        lines |= agreement(prompt, models, answers)
    lines["speed"] = speed(prompt, models, len(answers[0]))
    lines["size"] = size(models, ranks)
    if ranks == 1 or torch.distributed.get_rank() == 0:
        for name, value in lines.items():
            if value is not None:
                print(f"{name + ':':<11}{_printable(value)}")
    if ranks > 1:
        torch.distributed.destroy_process_group()
    return 0


def _load_stock(task: Task, adapter: str | None, has_own_tokenizer: bool) -> PreTrainedModel:
    """The adapter goes in before quantizing, since it may bring its own embeddings."""
    stock = task.load_stock()
    if has_own_tokenizer and len(task.tokenizer) > stock.get_input_embeddings().num_embeddings:
        stock.resize_token_embeddings(len(task.tokenizer), mean_resizing=False)
    return with_adapter(stock, adapter) if adapter else stock


def _load_quantized(
    task: Task, adapter: str | None, mode: str | None, ranks: int
) -> PreTrainedModel:
    with progress_on_a_terminal():
        model = load_source(task.opened, mode, parallel=ParallelConfig(tp_size=ranks))
    return with_adapter(model, adapter) if adapter else model


def _weight_types(task: Task, model: PreTrainedModel, mode: str | None) -> str:
    """Stored codes are kept whatever `--quantize` asks for, so their own types are shown."""
    if mode and task.opened.is_quantized():
        types = {type_name(p) for p in model.parameters() if isinstance(p, QuantizedWeight)}
        return "+".join(sorted(types))
    return mode or "as stored"


def _choose_cache(model: PreTrainedModel, dtype: str) -> None:
    """For the parts that have opdeck's `generate`, since no other reads the setting."""
    parts = [part for part in model.modules() if graphs_of(part) and hasattr(part, "generate")]
    if not parts:
        raise ValueError("--kv-cache-dtype needs a model that generates")
    for part in parts:
        vars(part.generation_config)["kv_cache_dtype"] = dtype


def _only_the_cpu_has_kernel(op: type[OpBuilder], accelerator: Accelerator) -> bool:
    if accelerator.device_type == "cpu":
        return False
    is_on_reference = routed_kernel(op, accelerator.device_type).name == REFERENCE
    return is_on_reference and routed_kernel(op, "cpu").name != REFERENCE


def _faster_device(
    prompt: Prompt, model: PreTrainedModel, tokens: int, accelerator: Accelerator
) -> tuple[str, str]:
    """The faster of the CPU and the accelerator's device, and a line that says why."""
    names = {"cpu": "cpu", accelerator.current_device_name(): accelerator.name}
    seconds = {}
    for device in names:
        model, prompt = model.to(device), prompt.to(device)
        prompt.answer(model, tokens, exactly=True).cpu()  # this builds and captures
        (seconds[device],) = seconds_per_answer(prompt, [model], tokens)
    winner, loser = sorted(seconds, key=seconds.__getitem__)
    rates = " against ".join(
        f"{rate(prompt.task, seconds[d], tokens)} on {d}" for d in (winner, loser)
    )
    return winner, f"{rates}; {VARIABLE}={names[loser]} takes the other"


def _printable(text: str) -> str:
    """A model's output must not drive the terminal, or pass for another line of the report."""
    escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text.strip())
    return escaped.replace("\n", "\n" + " " * 11)
