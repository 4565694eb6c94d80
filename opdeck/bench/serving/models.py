"""The models that the servers load."""

from pathlib import Path
from typing import NamedTuple

from opdeck.bench.engines.families import as_published
from opdeck.bench.engines.random_files import SHAPES, write_random_llama
from opdeck.integrations.transformers.pretrained import load_source
from opdeck.integrations.transformers.saving.by_name import save_model
from opdeck.integrations.transformers.sources.source import Source

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "1B")


class Model(NamedTuple):
    name: str
    path: Path  # on the disk, so that no server has anything to fetch
    quantize: str | None  # None for a GGUF file of random weights

    @property
    def is_random(self) -> bool:
        return self.quantize is None

    @property
    def options(self) -> tuple[str, ...]:
        """For `opdeck serve`."""
        return ("--quantize", self.quantize) if self.quantize else ()

    def as_gguf(self, folder: Path) -> Path:
        if self.is_random:
            return self.path
        model = load_source(Source(self.path), self.quantize, for_gguf=True)
        return save_model(model, folder / "Q8_0.gguf")


def prepare(source: str, folder: Path) -> Model:
    """A name in `SHAPES` gives a Q4_K_M file of random weights. Any other model runs in int8."""
    if source in SHAPES:
        path = folder / "Q4_K_M.gguf"
        write_random_llama(path, SHAPES[source], "Q4_K_M", has_tokenizer=True)
        return Model(f"{source} Q4_K_M", path, None)
    return Model(f"{source.rstrip('/').rpartition('/')[2]} int8", as_published(source), "int8")
