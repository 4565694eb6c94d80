"""Replaces the model in a folder, and keeps the folder's other files and variants loadable."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from opdeck.integrations.overrides import overriding
from opdeck.integrations.transformers.folders import checksums
from opdeck.integrations.transformers.folders.notes import ID_KEY, is_saved_by_opdeck
from opdeck.integrations.transformers.folders.replacing import Draft, replacing_files
from opdeck.integrations.transformers.folders.weight_files import (
    CONFIG,
    GENERATION_CONFIG,
    entry_files,
    entry_names,
    has_id,
    pickled_entry_files,
    shards_of,
    with_id,
    write_json,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.quantizers.base import HfQuantizer

# Settings that do not change what the weights mean.
_INCIDENTAL = {"transformers_version", "dtype", "use_cache", ID_KEY}


@contextlib.contextmanager
def described_as(
    model: "PreTrainedModel", settings: object, quantizer: "HfQuantizer | None"
) -> Iterator[None]:
    """In the block, the model is saved with this `quantization_config`, or with none."""
    with (
        overriding(model, hf_quantizer=quantizer),
        overriding(model.config, quantization_config=settings),
    ):
        if settings is None:
            del model.config.quantization_config
        yield


@contextlib.contextmanager
def replacing_model(
    folder: Path, config: "PreTrainedConfig", variant: str | None = None
) -> Iterator[Draft]:
    """Yields an empty draft, whose files replace the folder's model if the block succeeds."""
    with replacing_files(folder) as draft:
        yield draft
        single, index = (draft.path / name for name in entry_names(variant))
        if not (single.exists() or index.exists()):
            raise ValueError(f"there are no tensors to take the place of the model in {folder}")
        entries, pickled = entry_files(folder), pickled_entry_files(folder)
        earlier = {name for name in entries if entries[name] == (variant or None)}
        others = [name for name, its in (entries | pickled).items() if its != (variant or None)]
        for name in {single.name, index.name} - entries.keys():
            if (folder / name).is_file():  # names ignore case here, and it has another spelling
                earlier.add(name)
                others = [other for other in others if other.lower() != name.lower()]
        is_shared = bool(others) and (folder / CONFIG).is_file()
        if is_shared:
            _require_the_same_model(folder, draft.path, config, others[0], variant)
        config_id = _identify_config(draft.path / CONFIG, is_shared=is_shared)
        if is_shared and variant:
            shutil.copyfile(folder / CONFIG, draft.path / CONFIG)

        shards = shards_of(index)
        files = [draft.path / name for name in sorted(shards)] or [single]
        save_id = checksums.stamp(files, config_id)
        old_shards = {shard for name in earlier for shard in shards_of(folder / name)}
        # A name is never used twice, or a reader of the old index could open a new shard.
        if shards and (any(map(has_id, old_shards)) or any((folder / n).exists() for n in shards)):
            _rename_shards(index, save_id)
        draft.obsolete |= earlier
        draft.shards |= (old_shards | shards_of(index)) - {single.name}


def _require_the_same_model(
    folder: Path, draft: Path, config: "PreTrainedConfig", other: str, variant: str | None
) -> None:
    """Raises if the save would change the configuration, which a folder's variants share."""
    # The class fills in what another release of transformers left out, or spelled differently.
    old, new = (type(config).from_json_file(each / CONFIG).to_dict() for each in (folder, draft))
    differences = _differences(old, new)
    generations = [each / GENERATION_CONFIG for each in (folder, draft)]
    if variant and all(path.is_file() for path in generations):
        differences += _differences(*(json.loads(path.read_bytes()) for path in generations))
    if differences:
        raise ValueError(
            f"{folder} also holds {other}, which needs the configuration that is there, and this "
            f"model's differs in {', '.join(differences[:3])}: save it into a folder of its own"
        )


def _differences(old: dict[str, object], new: dict[str, object]) -> list[str]:
    keys = sorted((old.keys() | new.keys()) - _INCIDENTAL)
    return [key for key in keys if key[:1] != "_" and not _are_alike(old.get(key), new.get(key))]


def _are_alike(old: object, new: object) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return not _differences(*({str(k): v for k, v in each.items()} for each in (old, new)))
    return old == new


def _identify_config(path: Path, *, is_shared: bool) -> str:
    """Returns the configuration's id, and writes it into a quantized model's settings.

    A configuration that several variants share has no id.
    """
    settings = json.loads(path.read_bytes())
    quantization = settings.get("quantization_config") or {}
    quantization.pop(ID_KEY, None)
    config_id = checksums.NO_ID
    if not is_shared:
        essential = {key: value for key, value in settings.items() if key not in _INCIDENTAL}
        config_id = checksums.id_of(json.dumps(essential, sort_keys=True))
        if is_saved_by_opdeck(quantization):
            quantization[ID_KEY] = config_id
    write_json(path, settings)
    return config_id


def _rename_shards(index: Path, save_id: str) -> None:
    for name in shards_of(index):
        index.with_name(name).rename(index.with_name(with_id(name, save_id)))
    contents = json.loads(index.read_bytes())
    files = {key: with_id(name, save_id) for key, name in contents["weight_map"].items()}
    write_json(index, {**contents, "weight_map": files})
