"""How far int4 is from fp32, beside the Q4_K_M file that llama.cpp makes with no importance matrix.

Every model runs on opdeck's kernels, which hold that file's values exactly. llama.cpp's own round
their inputs more coarsely, and would only add to its divergence.

The texts are unseen, but int4's rules were chosen on `MODELS`. Only the second tries the K types
throughout: 256 does not divide the first's width, so its Q4_K_M file is mostly Q5_0 and Q8_0.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.imports import require
from opdeck.bench.perplexity import unseen_texts
from opdeck.bench.results import Case, Goal, short_name
from opdeck.integrations.transformers.pretrained import load_model, load_source
from opdeck.integrations.transformers.running.task import Task
from opdeck.integrations.transformers.saving.by_name import save_model

from .families import as_published
from .llama_cpp import convert_with, requantize
from .peers import if_installed

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m")
_INT4, _AS_GGUF, _PEER = "opdeck int4", "opdeck int4 as GGUF", "llama.cpp Q4_K_M"
_TOKENS = 512  # of each text


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    task, name = Task(source), short_name(source)
    stock, files = task.load_stock(), {_AS_GGUF: folder / "int4.gguf"}
    save_model(load_source(task.opened, "int4", for_gguf=True), files[_AS_GGUF])
    with if_installed(_PEER):
        convert_with(options.converter, lambda _: as_published(source))(stock, folder / "f16.gguf")
        files[_PEER] = requantize(options.llama_cpp, folder / "f16.gguf", "Q4_K_M")
    models = {_INT4: load_model(source, quantize="int4")}
    sizes = {_INT4: sum(parameter.nbytes for parameter in models[_INT4].parameters())}
    for key, path in files.items():
        models[key] = load_model(path)
        tensors = require("gguf", "engines").GGUFReader(path).tensors
        sizes[key] = sum(int(tensor.n_bytes) for tensor in tensors)

    texts = (task.tokenizer(text, return_tensors="pt")["input_ids"] for text in unseen_texts())
    by_text = [divergences(models, stock, ids[:, :_TOKENS]) for ids in texts]
    means = {key: float(torch.cat([each[key] for each in by_text]).mean()) for key in models}
    for key in models:
        figures = {"MB": sizes[key] / 1e6, "KL divergence × 1000": 1000 * means[key]}
        yield Case(f"{name} {key}", {}, figures=figures)
    if _PEER in models:
        for key in (_INT4, _AS_GGUF):
            for what, measured in (("bytes", sizes), ("KL divergence", means)):
                ratio = measured[key] / measured[_PEER]
                yield Goal(f"{name} {key}: {what} against Q4_K_M", ratio, 1.0, at_most=True)


@torch.no_grad()
def divergences(
    models: Mapping[str, nn.Module], stock: nn.Module, ids: Tensor
) -> dict[str, Tensor]:
    """Each model's KL divergence from `stock`, at each position of one text."""

    def predictions(model: nn.Module) -> Tensor:
        return model(ids, use_cache=False).logits[0].log_softmax(-1)

    expected = predictions(stock)
    return {
        key: F.kl_div(predictions(model), expected, reduction="none", log_target=True).sum(-1)
        for key, model in models.items()
    }
