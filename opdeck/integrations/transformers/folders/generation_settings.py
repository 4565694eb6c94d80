"""Reads the parts of a folder's `generation_config.json` that transformers would drop."""

import json
from pathlib import Path

import torch

from .weight_files import GENERATION_CONFIG

CACHE_DTYPE = "kv_cache_dtype"


def overlooked_generation_settings(source: str) -> dict[str, object] | None:
    """The folder's generation settings, or None if transformers reads them correctly by itself.

    It silently ignores `kv_cache_dtype` in some files, and the whole file if that has a byte-order
    mark or is in UTF-16, as Windows' editors and PowerShell often write it.
    """
    if not (path := Path(source, GENERATION_CONFIG)).is_file():
        return None
    data = path.read_bytes()
    try:
        settings = json.loads(data)
    except ValueError as error:
        raise OSError(f"{path} is not valid JSON: {error}") from None
    kept = keeping_cache_dtype(settings) if isinstance(settings, dict) else settings
    return None if json.detect_encoding(data) == "utf-8" and kept == settings else kept


def keeping_cache_dtype(settings: dict[str, object]) -> dict[str, object]:
    """Clears `_from_model_config`, under which transformers drops unknown settings."""
    if (dtype := settings.get(CACHE_DTYPE)) is None:
        return settings
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    return {**settings, CACHE_DTYPE: dtype, "_from_model_config": False}
