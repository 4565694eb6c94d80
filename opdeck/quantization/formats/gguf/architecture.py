"""One of GGUF's architectures, declared so that it can be both read and written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .keys import Keys
from .settings.part import Config, Part
from .stored import Stored


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # as `general.architecture` gives it
    model_type: str  # as a `config.json` gives it

    # Read in order, after the sizes that every model has. A key that none of them reads is refused.
    settings: tuple[Part, ...]
    # How parameters are stored, by patterns for their names within a layer. The first match counts.
    # With none, a parameter is stored as it is, under the name that the `gguf` package gives it.
    tensors: Callable[[Config], Mapping[str, Stored]] = lambda config: {}

    # Several may share a name. One that passes this test comes before the one that has no test.
    applies: Callable[[Keys], bool] | None = None
    # A model of this type gets its family's tokenizer, unless the saved one names no class.
    has_fixed_tokenizer: bool = False
