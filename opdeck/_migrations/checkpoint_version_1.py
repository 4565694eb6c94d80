"""Reads what is particular to version 1 of `opdeck.parallel.save_checkpoint`'s folders."""

import io
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.checkpoint import Metadata

# The notes that it lacks. Loading leaves these parts of a model as they are.
MISSING_NOTES = dict.fromkeys(("settings", "quantized", "own", "replicas", "common generators"))


def verify(path: Path, metadata: "Metadata", rank: int, ranks: int) -> None:
    """Checks this rank's share of the tensors against the CRCs of their zip archives.

    Version 1 has no other checksums, and torch does not check these.
    """
    for place in list(metadata.storage_data.values())[rank::ranks]:
        with (path / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            archive = zipfile.ZipFile(io.BytesIO(file.read(place.length)))
        has_checksums = any(member.CRC for member in archive.infolist())  # torch may omit them
        if has_checksums and archive.testzip():
            raise ValueError(f"{place.relative_path} fails its checksum")
