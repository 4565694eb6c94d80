"""Turns quantized weights into files' tensors and back, with one module for each format.

A format in safetensors files has `METHOD`, its name in `config.json`; `PARTS`, the names of a
weight's tensors, with `{}` for the parameter's; `check(settings)`; and `read(parts, settings)`.
"""

from typing import Any

from . import _awq, _gptq
from . import _compressed_tensors as compressed_tensors
from ._gguf import GgufFile as GgufFile
from ._version1 import FILE_NAME as FILE_NAME
from ._version1 import SavedModel as SavedModel

FORMATS: dict[str, Any] = {format.METHOD: format for format in (compressed_tensors, _gptq, _awq)}
