"""Turns quantized weights into files' tensors and back, with one module for each format.

A format in safetensors files has `METHOD`, its name in `config.json`; `PARTS`, the names of a
weight's tensors, with `{}` for the parameter's; `check(settings)`; and `read(parts, settings)`.
"""

from typing import Any

from . import awq, compressed_tensors, gptq

FORMATS: dict[str, Any] = {format.METHOD: format for format in (compressed_tensors, gptq, awq)}
