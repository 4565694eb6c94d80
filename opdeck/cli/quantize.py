"""Quantize a model into a folder that transformers opens, or a GGUF file."""

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from opdeck._utils.text_table import format_table
from opdeck.bench.tasks import quiet_transformers, weight_bytes
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.pretrained import load_source
from opdeck.integrations.transformers.saving.companions import save_with_companions
from opdeck.integrations.transformers.sources.source import Source
from opdeck.quantization.formats.gguf.parts import is_gguf_name
from opdeck.quantization.weight import QuantizedWeight, type_name

from .arguments import model_source

_ROWS = 4096  # at a time, so that no weight is there twice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("folder", help="where to save it: a folder, or a name that ends in .gguf")
    parser.add_argument("--quantize", choices=MODES, help="default: int8, for a float model")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="NAME", help="layers to leave in float"
    )


def run(options: argparse.Namespace) -> int:
    source = Source(model_source(options.model))
    target = Path(os.path.expanduser(options.folder))
    quiet_transformers()
    mode = options.quantize or (None if source.is_quantized() else "int8")
    _check_target(target, source, mode)
    errors: dict[str, float] = {}

    def observe(name: str, floats: Tensor, weight: QuantizedWeight, total: int) -> None:
        errors[name] = _error(floats, weight)
        print(f"[{len(errors)}/{total}] {name}", file=sys.stderr)

    if is_gguf_name(target):
        from opdeck.integrations.transformers.saving.gguf.converting import convert_to_gguf

        model, written = convert_to_gguf(source, target, mode, options.exclude, observe)
        stored = {
            name: ("+".join(dict.fromkeys(e.kind for e in entries)), sum(e.nbytes for e in entries))
            for name, entries in written.items()
        }
        size, where = target.stat().st_size, ""
    else:
        model = load_source(source, mode, options.exclude, observer=observe)
        save_with_companions(model, source, target)
        stored = {
            name: (type_name(p) if isinstance(p, QuantizedWeight) else "float", p.nbytes)
            for name, p in model.named_parameters()
        }
        size, where = weight_bytes(model), " in memory"
    print(_table(model, stored, errors))
    whole = 4 * sum(p.numel() for name, p in model.named_parameters() if name in stored)
    print(f"\nsaved {target}: {size / 1e6:.1f} MB{where}, {size / whole:.0%} of fp32's")
    return 0


def _check_target(target: Path, source: Source, mode: str | None) -> None:
    if not target.exists():
        return
    if is_gguf_name(target):
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder")
        if mode and source.file and target.samefile(source.file.path):
            raise ValueError(f"{target} is the model's own file, whose weights would be lost")
    elif not target.is_dir():
        raise NotADirectoryError(f"{target} is not a folder")
    elif os.path.exists(source.home) and target.samefile(source.home):
        raise ValueError(f"{target} is the model's own folder, whose weights would be lost")


def _table(model: nn.Module, stored: dict[str, tuple[str, int]], errors: dict[str, float]) -> str:
    """`stored` has each parameter's type and bytes, and `errors` those of the layers."""
    by_weight = {
        id(weight): f"{errors[layer]:.2%}"
        for name, weight in model.named_parameters(remove_duplicate=False)
        if (layer := name.removesuffix(".weight")) in errors
    }
    rows = []
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and name in stored:
            shape, (kind, size) = " × ".join(map(str, weight.shape)), stored[name]
            error = by_weight.get(id(weight), "-")
            rows.append((name.removesuffix(".weight"), shape, kind, f"{size / 1e6:.2f}", error))
    return format_table(("layer", "shape", "type", "MB", "error"), rows)


def _error(floats: Tensor, weight: QuantizedWeight) -> float:
    """The difference, as a share of the weight's norm."""
    pieces = zip(floats.split(_ROWS, -2), weight.split(_ROWS, -2), strict=True)
    squares = sum(float((f.float() - w.dequantize().float()).norm()) ** 2 for f, w in pieces)
    return squares**0.5 / (float(floats.norm(dtype=torch.float32)) or 1.0)
