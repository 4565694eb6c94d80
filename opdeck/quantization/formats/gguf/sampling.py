"""The `general.sampling.*` keys, which llama.cpp takes as its defaults, as `generate`'s settings.

llama.cpp has no `do_sample`: it samples unless the temperature is 0. It applies the repetition
penalty to the last 64 tokens by default, and transformers to all of them. llama.cpp's converter
treats the two penalties as one setting, and so does this module.
"""

import math
import warnings
from collections.abc import Mapping

from .header import Value

_PREFIX = "general.sampling."
# llama.cpp's name for each of transformers' settings.
_SAMPLERS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_PENALTY = "penalty_repeat"
# With a value of 0, these keys turn off a sampler that transformers does not have anyway.
_OFF_AT_ZERO = ("mirostat", "xtc_probability", "penalty_last_n")


def read_sampling(metadata: Mapping[str, Value]) -> dict[str, float]:
    """The settings for a `GenerationConfig`. Warns about the keys that it has no setting for."""
    keys = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
    numbers = {
        key: float(f"{value:.7g}")  # in 32 bits, 0.6 is 0.60000002
        for key, value in keys.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
    applied = {key for key in (*_SAMPLERS.values(), _PENALTY) if key in numbers}
    applied |= {key for key in _OFF_AT_ZERO if numbers.get(key) == 0}
    if ignored := sorted(keys.keys() - applied):
        names = ", ".join(_PREFIX + key for key in ignored[:8])
        warnings.warn(f"opdeck does not apply or save {names}", stacklevel=1)

    settings = _sampler_settings(numbers)
    if numbers.get(_PENALTY, 0) > 0 and numbers.get("penalty_last_n") != 0:
        settings["repetition_penalty"] = numbers[_PENALTY]
    return settings


def _sampler_settings(numbers: Mapping[str, float]) -> dict[str, float]:
    """Clamps the values that turn a sampler off in llama.cpp, but that transformers rejects."""
    settings = {name: numbers[key] for name, key in _SAMPLERS.items() if key in numbers}
    if not settings:
        return {}
    if settings.get("temperature", 1) <= 0:
        return {"do_sample": False}  # transformers will not save sampling settings beside this
    if "top_k" in settings:
        settings["top_k"] = max(int(settings["top_k"]), 0)
    for name in settings.keys() & {"top_p", "min_p"}:
        settings[name] = min(max(settings[name], 0.0), 1.0)
    return {**settings, "do_sample": True}


def sampling_keys(settings: Mapping[str, float | None]) -> dict[str, Value]:
    """The keys for a `GenerationConfig`'s settings."""
    keys: dict[str, Value] = {}
    if settings.get("do_sample"):
        for name, key in _SAMPLERS.items():
            if (value := settings.get(name)) is not None:
                keys[key] = int(value) if name == "top_k" else float(value)
    elif settings.get("do_sample") is False:
        keys["temp"] = 0.0
    if (penalty := settings.get("repetition_penalty")) is not None:
        keys[_PENALTY] = float(penalty)
    return {_PREFIX + key: value for key, value in keys.items()}
