"""Which files in a folder hold a model's weights.

A reader starts from an entry file: the one safetensors file, or else an index of shards.
"""

import json
import re
from pathlib import Path

from opdeck._migrations.single_file import FILE_NAME

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_ENTRY = re.compile(r"model(?:\.(.+))?\.safetensors|model\.safetensors\.index(?:\.(.+))?\.json")
_PICKLED = re.compile(r"pytorch_model(?:\.(.+))?\.bin|pytorch_model\.bin\.index(?:\.(.+))?\.json")
_SHARD = re.compile(r"(.+?)(-[0-9a-f]{8})?(-\d+-of-\d+\.(?:safetensors|bin))")


def entry_names(variant: str | None) -> tuple[str, str]:
    """The names of the single file, which transformers prefers, and of the index."""
    infix = f".{variant}" if variant else ""
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def entry_files(folder: Path) -> dict[str, str | None]:
    """The entry files that the folder has, by name, each with its variant."""
    found = _variants(folder, _ENTRY)
    if (folder / FILE_NAME).is_file():
        found[FILE_NAME] = None
    return found


def pickled_entry_files(folder: Path) -> dict[str, str | None]:
    """The same for `pytorch_model.bin`, which transformers reads if there are no safetensors."""
    return _variants(folder, _PICKLED)


def _variants(folder: Path, pattern: re.Pattern[str]) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    # Where names ignore case, a reader also finds the usual ones under another spelling.
    for name in sorted({*entry_names(None), *(path.name for path in folder.glob("*model.*"))}):
        match = pattern.fullmatch(name)
        if match and not _SHARD.fullmatch(name) and (folder / name).is_file():
            found[name] = match[1] or match[2]
    return found


def shards_of(entry: Path) -> set[str]:
    """The shards that an index names. A single file has none, and nor has a damaged index.

    An I/O error is raised, since otherwise the shards would be taken for unused and deleted.
    """
    if entry.suffix != ".json":
        return set()
    try:
        names = set(json.loads(entry.read_bytes())["weight_map"].values())
        return {name for name in names if Path(name).name == name and name.endswith(".safetensors")}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def files_in_use(folder: Path) -> set[str]:
    """The entry files of every variant, and their shards."""
    entries = entry_files(folder)
    return set(entries).union(*(shards_of(folder / name) for name in entries))


def has_id(shard: str) -> bool:
    match = _SHARD.fullmatch(shard)
    return bool(match and match[2])


def with_id(shard: str, save_id: str) -> str:
    """The shard's name with the save's id, as in `model-1f2e3d4c-00001-of-00003.safetensors`."""
    return _SHARD.sub(rf"\1-{save_id}\3", shard)


def write_json(path: Path, value: object) -> None:
    """Keeps the order of the keys, on which a configuration's labels depend."""
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
