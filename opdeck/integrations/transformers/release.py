"""Earlier releases of transformers lack the hooks, and would make weights up in silence."""

import functools
from typing import Any

from opdeck._utils.optional import release_of, require

_OLDEST = "5.17"


def is_too_old() -> bool:
    return release_of(require("transformers", "transformers").__version__) < release_of(_OLDEST)


def recent_transformers() -> Any:
    transformers = require("transformers", "transformers")
    if is_too_old():
        raise ImportError(
            f"opdeck loads and saves models with transformers {_OLDEST} or later, "
            f"not {transformers.__version__}"
        )
    return transformers


def refuse_to_save() -> None:
    base = require("transformers.modeling_utils", "transformers").PreTrainedModel
    stock = base.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(type(p).__module__.startswith("opdeck.") for p in model.parameters()):
            recent_transformers()
        return stock(model, *args, **kwargs)

    base.save_pretrained = save_pretrained
