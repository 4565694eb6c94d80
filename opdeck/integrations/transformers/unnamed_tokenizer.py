"""A tokenizer whose saved rules `AutoTokenizer` keeps beside any model."""

import json
import os
from pathlib import Path

from transformers import PreTrainedTokenizerFast


class UnnamedTokenizer(PreTrainedTokenizerFast):
    """It is saved with an empty `tokenizer_class`, for which `tokenizer.json` is read as it is.

    Beside a Qwen2 model, `AutoTokenizer` replaces any class that is named with `Qwen2Tokenizer`.
    That keeps only the vocabulary, and normalizes and splits a text by Qwen's own rules.
    """

    __module__ = "opdeck.integrations.transformers"  # its name in pickles

    def _save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        file_names: tuple[str, ...],
        legacy_format: bool | None = None,
        filename_prefix: str | None = None,
    ) -> tuple[str, ...]:
        """transformers calls it once the configuration is written, and before any upload."""
        (path,) = (Path(name) for name in file_names if name.endswith("tokenizer_config.json"))
        config = json.loads(path.read_bytes()) | {"tokenizer_class": ""}
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, file_names, legacy_format, filename_prefix)
