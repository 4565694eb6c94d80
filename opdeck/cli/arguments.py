"""Checks of the models and adapters that the commands are given."""

import os
import re


def adapter_source(text: str) -> str:
    source = os.path.expanduser(text)
    if os.path.exists(source):
        if not os.path.isfile(os.path.join(source, "adapter_config.json")):
            raise FileNotFoundError(f"{source!r} is not a folder with an adapter_config.json")
    elif not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise FileNotFoundError(f"{source!r} is neither an adapter's folder nor a hub name")
    return source


def model_source(text: str) -> str:
    source = os.path.expanduser(text)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+(/.+\.gguf)?)?", source)
    if not (is_name or os.path.exists(source)):
        raise FileNotFoundError(f"{source!r} is neither a folder nor a hub name, nor a GGUF file")
    return source
