"""The declaration of a GGUF architecture, which serves both to read and to write it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .keys import Keys
from .settings.part import Config, Part
from .stored import Stored


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # as `general.architecture` gives it
    model_type: str  # as a `config.json` gives it

    # Read in order, after the sizes that every model has. A key that none reads is rejected.
    settings: tuple[Part, ...]
    # How parameters are stored, by patterns for their names within a layer. The first match counts.
    # With none, a parameter is stored as it is, under the name that the `gguf` package gives it.
    tensors: Callable[[Config], Mapping[str, Stored]] = lambda config: {}

    # Architectures may share a name. One whose test passes is chosen over the one with no test.
    applies: Callable[[Keys], bool] | None = None
    # Whether AutoTokenizer forces this family's tokenizer class on a folder that names any class.
    has_fixed_tokenizer: bool = False
