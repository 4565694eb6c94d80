"""The server's options. `opdeck.cli.serve` describes each one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdeck.inject.batching.requests import Limits

KEY_VARIABLE = "OPDECK_API_KEY"
MAX_BODY_BYTES = 4 * 2**20
COMPLETION_QUEUE = 256
EMBEDDING_QUEUE = 4096  # clients send texts by the thousand in one request


@dataclass(frozen=True)
class Options:
    source: str
    name: str  # what a request's `model` says
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)  # from a name to its source
    limits: Limits = field(default_factory=Limits)
    max_queue: int | None = None
    max_body_bytes: int = MAX_BODY_BYTES
    ranks: int = 1

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("--served-name is empty")
        if self.name in self.adapters:
            raise ValueError(f"{self.name} names both the model and an adapter")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ValueError("an API key is one or more ASCII letters, digits and symbols")
