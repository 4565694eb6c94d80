"""Tuning results in the cache, with a file for each class of shapes so that writers never clash."""

import contextlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from opdeck._utils.errors import tolerating
from opdeck._utils.files import atomic_write
from opdeck.op_builder.build.cache import cache_root
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import REFERENCE, KernelError
from opdeck.op_builder.selection.technologies import candidates

_NOISE = 0.03  # the fraction by which a configuration must beat an earlier one


@dataclass(frozen=True)
class Record:
    """Each configuration's seconds per call, or why it was rejected. The default comes first."""

    operator: str
    shapes: str
    seconds: dict[str, float]
    set_aside: dict[str, str]

    @property
    def chosen(self) -> str:
        if not self.seconds:
            return REFERENCE
        limit = min(self.seconds.values()) * (1 + _NOISE)
        return next(name for name, seconds in self.seconds.items() if seconds <= limit)


def folder_for(builder: Declaration) -> Path:
    """The op's folder of records, which changes with its kernels, compiler, device and torch."""
    parts = [builder.target.device_type, builder.target.fingerprint(), torch.__version__]
    parts += [digest(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*.py"))]
    for candidate in candidates(builder):
        with contextlib.suppress(KernelError, ImportError):  # its compiler is not here
            parts.append(candidate.fingerprint())
    return _folder_of_op(builder) / digest(*parts)


def records_of(builder: Declaration) -> list[Record]:
    """The records that are valid for the builder's target."""
    with tolerating(OSError):
        if _folder_of_op(builder).is_dir():
            found = filter(None, map(read, folder_for(builder).glob("*.json")))
            return sorted(found, key=lambda record: (record.operator, record.shapes))
    return []


def read(path: Path) -> Record | None:
    with tolerating(OSError, ValueError, TypeError, AttributeError, RecursionError):
        record = Record(**json.loads(path.read_bytes()))
        texts = (record.operator, record.shapes, *record.set_aside.values())
        has_times = all(0 <= seconds < math.inf for seconds in record.seconds.values())
        if has_times and all(isinstance(text, str) for text in texts):
            return record
    return None


def write(path: Path, record: Record) -> None:
    with tolerating(OSError):  # without a writable cache, each process measures again
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(asdict(record)), encoding="utf-8")


def _folder_of_op(builder: Declaration) -> Path:
    return cache_root() / "tuning" / f"{builder.namespace}.{builder.NAME}"
