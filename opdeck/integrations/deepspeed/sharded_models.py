"""Rejects a tensor-parallel model, whose shards the engine would overwrite with one rank's."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from opdeck.parallel.training.replicas import refuse_wrapper


def init_engine(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    model = inspect.signature(original).bind_partial(*args, **kwargs).arguments.get("model")
    if isinstance(model, nn.Module):
        refuse_wrapper("DeepSpeedEngine", model)
    original(*args, **kwargs)
