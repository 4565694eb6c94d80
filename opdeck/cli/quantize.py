"""Quantize a model into a folder that transformers opens."""

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from opdeck._utils.text_table import format_table
from opdeck.bench.tasks import quiet_transformers, weight_bytes
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.pretrained import load_source
from opdeck.integrations.transformers.saving.companions import save_with_companions
from opdeck.integrations.transformers.sources.source import Source
from opdeck.nn import QuantizedWeight

from .arguments import model_source

_ROWS = 4096  # at a time, so that no weight is there twice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("folder", help="where to save it")
    parser.add_argument("--quantize", choices=MODES, help="default: int8, for a float model")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="NAME", help="layers to leave in float"
    )


def run(options: argparse.Namespace) -> int:
    source = Source(model_source(options.model))
    folder = Path(os.path.expanduser(options.folder))
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    if folder.exists() and os.path.exists(source.home) and folder.samefile(source.home):
        raise ValueError(f"{folder} is the model's own folder, whose weights would be lost")
    quiet_transformers()
    mode = options.quantize or (None if source.is_quantized() else "int8")
    errors: dict[str, float] = {}

    def observe(name: str, floats: Tensor, weight: QuantizedWeight, total: int) -> None:
        errors[name] = _error(floats, weight)
        print(f"[{len(errors)}/{total}] {name}", file=sys.stderr)

    model = load_source(source, mode, options.exclude, observer=observe)
    save_with_companions(model, source, folder)

    rows, shown = [], set()
    named = [
        (n.removesuffix(".weight"), p) for n, p in model.named_parameters(remove_duplicate=False)
    ]
    by_weight = {id(weight): errors[name] for name, weight in named if name in errors}
    for name, weight in named:
        if weight.dim() > 1 and id(weight) not in shown:
            shown.add(id(weight))
            kind = f"int{weight.bits}" if isinstance(weight, QuantizedWeight) else "float"
            error = f"{by_weight[id(weight)]:.2%}" if id(weight) in by_weight else "-"
            shape = " × ".join(map(str, weight.shape))
            rows.append((name, shape, kind, f"{weight.nbytes / 1e6:.2f}", error))
    print(format_table(("layer", "shape", "type", "MB", "error"), rows))
    size, whole = weight_bytes(model), 4 * model.num_parameters()
    print(f"\nsaved {folder}: {size / 1e6:.1f} MB in memory, {size / whole:.0%} of fp32's")
    return 0


def _error(floats: Tensor, weight: QuantizedWeight) -> float:
    """The difference, as a share of the weight's norm."""
    pieces = zip(floats.split(_ROWS, -2), weight.split(_ROWS, -2), strict=True)
    squares = sum(float((f.float() - w.dequantize().float()).norm()) ** 2 for f, w in pieces)
    return squares**0.5 / (float(floats.norm(dtype=torch.float32)) or 1.0)
