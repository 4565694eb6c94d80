"""Checks the sizes in a quantized checkpoint's configuration, before memory is allocated."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdeck.integrations.transformers.release import recent_transformers

from .finding import find_file
from .quantize_config import SIDE_FILE

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MAX_NEW_VALUES = 2**24  # in the base model's newly initialized weights, such as a pooler's
_LARGEST_BUFFER = 2**30  # bytes
_MAX_VALUES_PER_BYTE = 4
# Building even an empty model takes time for each module. Its tensors' sizes must fit in 64 bits.
_LIMITS = (
    (re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|depth"), 1000),
    (re.compile(r"(n|num)_(\w+_)?(experts|heads?)"), 2**20),
    (re.compile(r"(\w+_)?(hidden|intermediate|vocab)_size|head_dim|d_model|n_embd"), 2**28),
)


def check_sizes(config: dict[str, Any], source: object) -> None:
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            check_sizes(value, source)
        elif type(value) is int:
            for pattern, limit in _LIMITS:
                if pattern.fullmatch(str(name)) and not -1 <= value <= limit:
                    raise ValueError(
                        f"{source}: its configuration's {name} is {value}, "
                        f"and opdeck reads from 0 to {limit}"
                    )


def check_empty_model(model: "PreTrainedModel", files: list[str]) -> None:
    """Compares the sizes that the configuration gave its tensors with what the files can hold."""
    for name, buffer in model.named_non_persistent_buffers():
        if buffer.nbytes > _LARGEST_BUFFER:
            raise ValueError(
                f"its configuration gives the buffer {name} the shape {list(buffer.shape)}, "
                f"and opdeck makes none of over {_LARGEST_BUFFER >> 30} GiB"
            )
    in_base = set(map(id, model.base_model.parameters()))
    needed = {
        name: parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in in_base and name not in model.all_tied_weights_keys
    }
    size = sum(Path(file).stat().st_size for file in files)
    count = sum(parameter.numel() for parameter in needed.values())
    if files and count > size * _MAX_VALUES_PER_BYTE + MAX_NEW_VALUES:
        name = max(needed, key=lambda name: needed[name].numel())
        raise ValueError(
            f"its configuration asks for {count} weights, which {size} bytes cannot hold; "
            f"the largest tensor is {name} {list(needed[name].shape)}"
        )


def check_config_file(source: str) -> None:
    """Checks the raw JSON, since some configuration classes build a list over the layers."""
    config, _ = recent_transformers().PreTrainedConfig.get_config_dict(source)
    try:
        check_sizes(config, source)
    except ValueError:
        # Only now, since looking for a file of a hub model is a request.
        if config.get("quantization_config") or find_file(source, SIDE_FILE):
            raise
