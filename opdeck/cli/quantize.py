"""Quantize a model into a folder that transformers opens, or a GGUF file."""

import argparse
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from opdeck._utils.imports import require
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.pretrained import load_source
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.integrations.transformers.saving.companions import save_with_companions
from opdeck.integrations.transformers.sources.source import Source
from opdeck.quantization.formats.gguf.parts import is_gguf_name
from opdeck.quantization.weight import QuantizedWeight, type_name

from .arguments import model_source
from .layer_table import Stored, layer_table

_ROWS = 4096  # at a time, so that no weight is there twice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument(
        "folder", metavar="output", help="where to save it: a folder, or a name that ends in .gguf"
    )
    parser.add_argument(
        "--quantize",
        choices=MODES,
        help="the type to quantize float weights to; quantized ones stay as they are. In a GGUF "
        "file, int8 is Q8_0, and int4 has the size of Q4_K_M (default: int8 for a float model, and "
        "no change for another)",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="NAME",
        help="leave the layers of this name in float, such as lm_head; may be repeated",
    )
    parser.add_argument("--verbose", action="store_true", help="list every layer")


def run(options: argparse.Namespace) -> int:
    source = Source(model_source(options.model))
    target = Path(os.path.expanduser(options.folder))
    quiet_transformers()
    mode = options.quantize or (None if source.is_quantized() else "int8")
    _check_target(target, source, mode)

    with _Progress() as progress:
        if is_gguf_name(target):
            model, stored = _write_gguf(source, target, mode, options.exclude, progress)
            size, where = target.stat().st_size, ""
        else:
            model, stored = _write_folder(source, target, mode, options.exclude, progress)
            size, where = weight_bytes(model), " in memory"
    print(layer_table(model, stored, progress.errors, every_layer=options.verbose))
    fp32_size = 4 * sum(p.numel() for name, p in model.named_parameters() if name in stored)
    print(
        f"\nsaved {target}: {size / 1e6:.1f} MB{where}, {size / fp32_size:.0%} of its size in fp32"
    )
    return 0


class _Progress:
    """Records each layer's error as it is quantized, and shows a bar on a terminal."""

    def __init__(self) -> None:
        self.errors: dict[str, float] = {}
        bars = require("tqdm", "transformers")
        self._bar = bars.tqdm(desc="quantizing", unit="layer", disable=None, leave=False)

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def __call__(self, name: str, floats: Tensor, weight: QuantizedWeight, total: int) -> None:
        self.errors[name] = _error(floats, weight)
        self._bar.total = total
        self._bar.update()


def _write_gguf(
    source: Source, target: Path, mode: str | None, exclude: list[str], progress: _Progress
) -> tuple[nn.Module, dict[str, Stored]]:
    from opdeck.integrations.transformers.saving.gguf.converting import convert_to_gguf

    model, written = convert_to_gguf(source, target, mode, exclude, progress)
    stored = {}
    for name, tensors in written.items():
        types = dict.fromkeys(tensor.kind for tensor in tensors)
        stored[name] = Stored("+".join(types), sum(tensor.nbytes for tensor in tensors))
    return model, stored


def _write_folder(
    source: Source, target: Path, mode: str | None, exclude: list[str], progress: _Progress
) -> tuple[nn.Module, dict[str, Stored]]:
    model = load_source(source, mode, exclude, observer=progress)
    save_with_companions(model, source, target)
    stored = {
        name: Stored(type_name(p) if isinstance(p, QuantizedWeight) else "float", p.nbytes)
        for name, p in model.named_parameters()
    }
    return model, stored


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


def _error(floats: Tensor, weight: QuantizedWeight) -> float:
    """The difference, as a share of the weight's norm."""
    pieces = zip(floats.split(_ROWS, -2), weight.split(_ROWS, -2), strict=True)
    squares = sum(float((f.float() - w.dequantize().float()).norm()) ** 2 for f, w in pieces)
    return squares**0.5 / (float(floats.norm(dtype=torch.float32)) or 1.0)
