"""Opens a transformers model in ONNX Runtime, OpenVINO and CTranslate2, on torch's thread count."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck._utils.imports import require

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Encoder = Callable[[Tensor], object]  # from token ids to an array of the last hidden states


@contextlib.contextmanager
def if_installed(engine: str) -> Iterator[None]:
    # Both would report to their makers as soon as they are imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")  # converters talk a lot
            logging.disable(logging.WARNING)
            yield
    except (ImportError, FileNotFoundError) as error:
        print(f"model: {engine} is left out: {error}", file=sys.stderr)
    finally:
        logging.disable(logging.NOTSET)


def encoders(source: str, model: PreTrainedModel, folder: Path) -> dict[str, Encoder]:
    found = {}
    for name, start in _ENCODERS.items():
        with if_installed(name):
            found[name] = start(source, model, folder)
    return found


def ctranslate2(kind: str, source: str, folder: Path) -> Any:
    engine, path = require("ctranslate2", "engines"), str(folder / "ctranslate2")
    engine.converters.TransformersConverter(source).convert(path, quantization="int8")
    return getattr(engine, kind)(path, intra_threads=torch.get_num_threads())


def _ctranslate2_encoder(source: str, _: PreTrainedModel, folder: Path) -> Encoder:
    encoder = ctranslate2("Encoder", source, folder)
    return lambda ids: encoder.forward_batch(ids.tolist()).last_hidden_state


def _onnx_runtime(_: str, model: PreTrainedModel, folder: Path) -> Encoder:
    engine, path = require("onnxruntime", "engines"), folder / "int8.onnx"
    # Without VNNI its products saturate, unless the weights give up a bit.
    has_vnni = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))
    quantize = require("onnxruntime.quantization", "engines").quantize_dynamic
    quantize(_exported(model, folder), path, per_channel=True, reduce_range=not has_vnni)
    options = engine.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = engine.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda ids: session.run(None, {"ids": ids.numpy()})[0]


def _openvino(_: str, model: PreTrainedModel, folder: Path) -> Encoder:
    """In the precision that it chooses for the processor, which is bf16 where that is native."""
    core = require("openvino", "engines").Core()
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    settings["ENABLE_CPU_PINNING"] = False  # it would pin the thread that the others run on
    request = core.compile_model(_exported(model, folder), "CPU", settings).create_infer_request()
    return lambda ids: request.infer([ids.numpy()], share_outputs=True)[0]


class _HiddenStates(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids).last_hidden_state


def _exported(model: PreTrainedModel, folder: Path) -> Path:
    require("onnx", "engines")
    if not (path := folder / "fp32.onnx").exists():
        sample, axes = torch.ones(2, 8, dtype=torch.long), {"ids": {0: "batch", 1: "tokens"}}
        options: Any = {"input_names": ["ids"], "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(_HiddenStates(model).eval(), (sample,), path, **options)
    return path


_ENCODERS = {
    "ONNX Runtime int8": _onnx_runtime,
    "CTranslate2 int8": _ctranslate2_encoder,
    "OpenVINO": _openvino,
}
