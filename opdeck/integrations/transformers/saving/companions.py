"""Saves the files that accompany a model's weights, such as its tokenizer."""

import filecmp
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opdeck._utils.imports import require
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
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "tekken.json", "normalizer.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_TEMPLATES = "additional_chat_templates"
_PROCESSORS = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_SENTENCES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def save_with_companions(model: "PreTrainedModel", source: Source, folder: Path) -> None:
    """Saves the model with its source's tokenizer, processor and sentence-transformers modules."""
    with replacing_model(folder, model.config) as draft:
        if source.self_contained_file:
            source.load_tokenizer().save_pretrained(draft.path)
        else:
            _copy_companions(source.home, draft.path)
        save_model(model, draft.path)
        templates = {*_chat_templates(folder), *_chat_templates(draft.path)}
        for names in ((*_TOKENIZER, *templates), _PROCESSORS, _SENTENCES):
            _rename_leftovers(names, folder, draft)


def _copy_companions(source: str, folder: Path) -> None:
    names = [*_TOKENIZER, *_chat_templates_of(source), *_PROCESSORS, *_SENTENCES]
    if modules := find_file(source, "modules.json"):
        with naming_damage(source):
            paths = [module["path"] for module in json.loads(modules.read_bytes())]
        inside = [path for path in paths if path and Path(path).name == path and path != ".."]
        names += [f"{path}/{n}" for path in inside for n in ("config.json", "model.safetensors")]
    for name in names:
        if path := find_file(source, name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _chat_templates_of(source: str) -> list[str]:
    """The files of the named chat templates in a folder or a hub model."""
    if Path(source).is_dir():
        return _chat_templates(Path(source))
    hub = require("transformers.utils.hub", "transformers")
    # transformers gives the names with their suffix from the hub, and without it from its cache.
    names = hub.list_repo_templates(source, local_files_only=False)
    return [f"{_TEMPLATES}/{name.removesuffix('.jinja')}.jinja" for name in names]


def _chat_templates(folder: Path) -> list[str]:
    paths = folder.glob(f"{_TEMPLATES}/*.jinja")
    return [path.relative_to(folder).as_posix() for path in paths]


def _rename_leftovers(names: Sequence[str], folder: Path, draft: Draft) -> None:
    """If the draft changes this set of files, renames the set's leftovers to `NAME.replaced`.

    An old chat template, for example, would otherwise be loaded with a new tokenizer.
    """
    arriving = [name for name in names if (draft.path / name).exists()]
    unchanged, _, _ = filecmp.cmpfiles(draft.path, folder, arriving, shallow=False)
    if unchanged == arriving:
        return
    for name in names:
        if name not in arriving and (folder / name).is_file():
            renamed = f"{name}.replaced"
            while (folder / renamed).exists():
                renamed += "~"
            (draft.path / renamed).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, draft.path / renamed)
            draft.obsolete.add(name)
