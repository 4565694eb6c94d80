"""`embedding_lookup` with no `status`, as an operator that writes to nothing.

Inductor (torch 2.13) cannot lower a call whose only written argument is None, so traced code calls
this instead. It has no kernels of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import fake
from ._builder import EmbeddingBuilder

_NAME = "embedding_lookup_or_raise"
_STATUS_AT = 6


def _without_status(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*args: Any) -> Tensor:
        return function(*args[:_STATUS_AT], None, *args[_STATUS_AT:])

    return call


lookup = torch.ops.opdeck.embedding_lookup.default

_signature = EmbeddingBuilder.schemas[0].removeprefix("embedding_lookup")
_library = torch.library.Library("opdeck", "FRAGMENT")
_library.define(
    _NAME + _signature.replace(" Tensor(a!)? status,", ""),
    # It may wait for the device, which a captured graph cannot.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_library.impl(_NAME, _without_status(lookup), "CompositeExplicitAutograd")
torch.library.register_fake(
    f"opdeck::{_NAME}", _without_status(fake.embedding_lookup), lib=_library
)

lookup_or_raise = getattr(torch.ops.opdeck, _NAME).default
