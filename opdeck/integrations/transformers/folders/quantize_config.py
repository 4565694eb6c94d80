"""Reads `quantize_config.json`, in which GPTQ's and AWQ's tools keep their settings."""

import json

from opdeck.quantization.formats.format import Settings

from .finding import find_file, naming_damage

SIDE_FILE = "quantize_config.json"


def with_quantize_config(source: str, settings: Settings | None) -> Settings | None:
    """The settings of `config.json`, completed by those of the file, if there is one."""
    if settings is not None and not isinstance(settings, dict):
        raise ValueError(f"{source}: quantization_config must be a JSON object, not {settings!r}")
    has_side_file = (settings or {}).get("quant_method") in (None, "gptq", "awq")
    if not has_side_file or not (path := find_file(source, SIDE_FILE)):
        return settings
    with naming_damage(source):
        side = json.loads(path.read_bytes())
    if not isinstance(side, dict):
        raise ValueError(f"{path} is damaged: it must hold a JSON object")
    given = {name: value for name, value in (settings or {}).items() if value is not None}
    # The tensors' shapes resolve any other conflict between the two files, but not this one.
    for name in given.keys() & side.keys() & {"format", "checkpoint_format"}:
        if str(given[name]).lower() != str(side[name]).lower():
            raise ValueError(f"{path} has the {name} {side[name]}, and config.json {given[name]}")
    return {"quant_method": "gptq", **side, **given}
