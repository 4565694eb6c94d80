"""The files that go with a model's weights."""

import filecmp
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opdeck.integrations.transformers.folders.finding import find_file, naming_damage
from opdeck.integrations.transformers.folders.replacing import Draft
from opdeck.integrations.transformers.sources.source import Source

from .by_name import save_model
from .draft import replacing_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "normalizer.json"),
)
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_SENTENCES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def save_with_companions(model: "PreTrainedModel", source: Source, folder: Path) -> None:
    """Saves it with its source's tokenizer, processor and sentence-transformers' modules."""
    with replacing_model(folder, model.config) as draft:
        if source.self_contained_file:
            source.load_tokenizer().save_pretrained(draft.path)
        else:
            _copy_companions(source.home, draft.path)
        save_model(model, draft.path)
        templates = {*_chat_templates(folder), *_chat_templates(draft.path)}
        for names in ((*_TOKENIZER, *templates), _PROCESSORS, _SENTENCES):
            _set_aside_strays(names, folder, draft)


def _copy_companions(source: str, folder: Path) -> None:
    names = [*_TOKENIZER, *_chat_templates(Path(source)), *_PROCESSORS, *_SENTENCES]
    if modules := find_file(source, "modules.json"):
        with naming_damage(source):
            paths = [module["path"] for module in json.loads(modules.read_bytes())]
        inside = [path for path in paths if path and Path(path).name == path and path != ".."]
        names += [f"{path}/{n}" for path in inside for n in ("config.json", "model.safetensors")]
    for name in names:
        if path := find_file(source, name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _chat_templates(folder: Path) -> list[str]:
    paths = folder.glob("additional_chat_templates/*.jinja")
    return [path.relative_to(folder).as_posix() for path in paths]


def _set_aside_strays(names: Sequence[str], folder: Path, draft: Draft) -> None:
    """Where another tokenizer arrives, say, what is left of the folder's would be read with it."""
    arriving = [name for name in names if (draft.path / name).exists()]
    unchanged, _, _ = filecmp.cmpfiles(draft.path, folder, arriving, shallow=False)
    if unchanged == arriving:
        return
    for name in names:
        if name not in arriving and (folder / name).is_file():
            aside = f"{name}.replaced"
            while (folder / aside).exists():
                aside += "~"
            (draft.path / aside).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, draft.path / aside)
            draft.obsolete.add(name)
