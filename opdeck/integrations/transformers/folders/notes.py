"""What opdeck adds to the `quantization_config` of a folder that it saves.

The key `opdeck` holds the `Notes`. Once opdeck is imported, it also makes `from_pretrained` load
the folder on opdeck's kernels. `opdeck_id` ties the configuration to its files of weights (see
one_save.py). `opdeck_rounds_per_token` marks an encoder that quantizes its inputs per token.
"""

import dataclasses
from dataclasses import dataclass, field

from opdeck.quantization.formats.format import Settings

# Version 1 is the single file of release bcdf629. Only a folder with compact weights needs 3.
VERSION, COMPACT_VERSION = 2, 3
_KEY = "opdeck"
# These are beside the notes, where release 47f9230 ignores them.
ID_KEY = "opdeck_id"
PER_TOKEN_KEY = "opdeck_rounds_per_token"  # true, or absent


@dataclass
class Notes:
    """What opdeck needs, beyond compressed-tensors' settings, to reproduce the saved model."""

    version: int = VERSION
    parameters: list[str] = field(default_factory=lambda: ["weight"])  # the quantized ones' names
    ragged_group_sizes: list[int] = field(default_factory=list)  # stored as smaller groups
    unchanged_modules: list[str] = field(default_factory=list)  # not swapped for our classes
    has_precise_head: bool = True
    has_original_format: bool = True  # as in `save_pretrained(save_original_format=...)`
    is_from_files: bool = True  # False for a `ModelFile`, whose tensors come as a state dict
    dtype: str | None = None
    buffer_dtypes: dict[str, str] = field(default_factory=dict)  # which `.to(dtype)` has rounded
    hidden: Settings = field(default_factory=dict)  # the real settings, if only opdeck can load
    compact: list[Settings] = field(default_factory=list)  # the weights to make compact again

    @classmethod
    def of(cls, settings: Settings) -> "Notes":
        stored = settings.get(_KEY, {})
        version = stored.get("version", VERSION)
        return cls(**stored) if version in (VERSION, COMPACT_VERSION) else cls(version)

    def added_to(self, settings: Settings) -> Settings:
        stored = dataclasses.asdict(self)
        if self.version == VERSION:
            del stored["compact"]  # earlier releases refuse a key that they do not know
        return {**settings, _KEY: stored}


def is_saved_by_opdeck(settings: Settings | None) -> bool:
    return _KEY in (settings or {})
