"""A GGUF file's metadata as the arguments of `AutoConfig.for_model`."""

from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.keys import Keys
from opdeck.quantization.formats.gguf.settings.model import read_settings
from opdeck.quantization.formats.gguf.settings.part import Reading
from opdeck.quantization.formats.gguf.vocabulary import Vocabulary


def read_file(file: GgufFile) -> Reading:
    architecture = file.architecture
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    reading = Reading(Keys(file.metadata, f"{architecture.name}."), shapes, file.read)
    reading.settings["model_type"] = architecture.model_type
    read_settings(architecture.settings, reading)
    reading.settings |= _special_tokens(file.vocabulary, reading.settings["vocab_size"])
    return reading


def _special_tokens(vocabulary: Vocabulary, rows: int) -> dict[str, int | list[int] | None]:
    if len(vocabulary.tokens) > rows:
        raise ValueError(f"it has {len(vocabulary.tokens)} tokens, and embeds only {rows}")
    stops = vocabulary.stop_ids
    return {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": None,
    }
