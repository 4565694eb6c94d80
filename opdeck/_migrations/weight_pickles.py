"""Version 1 of `QuantizedWeight`'s pickle, which release 47f9230 wrote."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.quantization.weight import PICKLE_VERSION, QuantizedWeight


def open_version_1(
    version: int,
    parts: Sequence[Tensor],
    about: tuple[str, tuple[int, ...], torch.dtype, str],
    is_parameter: bool,
) -> Tensor:
    packing, layout, dtype, role = about
    return QuantizedWeight(
        {
            "version": PICKLE_VERSION if version == 1 else version,
            "parts": tuple(parts),
            "packing": packing,
            "layout": layout,
            "dtype": dtype,
            "role": role,
            "is_parameter": is_parameter,
            "keeps_input_precision": False,
            "rounds_per_token": False,
        }
    )


def allow_with_weights_only() -> None:
    torch.serialization.add_safe_globals([(open_version_1, "opdeck.nn._weight._unpickled")])
