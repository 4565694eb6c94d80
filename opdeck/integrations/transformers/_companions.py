"""The files that go with a model's weights."""

import json
from pathlib import Path

from opdeck._files import replacing

from ._files import find_file, naming_damage
from ._source import Source

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "normalizer.json"),
)
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_SENTENCES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def copy_companions(opened: Source, folder: Path) -> None:
    """Its tokenizer, its processor and sentence-transformers' modules. An earlier model's go."""
    names = [*_TOKENIZER, *_PROCESSORS, *_SENTENCES]
    source = opened.home
    if opened.gguf:
        tokenizer = opened.load_tokenizer()
        for name in names:
            (folder / name).unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
        return
    if modules := find_file(source, "modules.json"):
        with naming_damage(source):
            paths = [module["path"] for module in json.loads(modules.read_bytes())]
        inside = [path for path in paths if path and Path(path).name == path and path != ".."]
        names += [f"{path}/{n}" for path in inside for n in ("config.json", "model.safetensors")]
    for name in names:
        if (path := find_file(source, name)) is None:
            (folder / name).unlink(missing_ok=True)
            continue
        (folder / name).parent.mkdir(exist_ok=True)
        with replacing(folder / name) as draft:
            draft.write_bytes(path.read_bytes())
