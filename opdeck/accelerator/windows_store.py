"""The rendezvous store on Windows, where torch has no HashStore and misreads non-ASCII paths."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from urllib.request import url2pathname

import torch.distributed as dist


def file_store(url: str | None, world_size: int, timeout: timedelta | None) -> dist.Store:
    """A store in the file of a `file://` URL, or in a temporary one. The last rank deletes it."""
    if url:
        path = os.path.abspath(url2pathname(url.removeprefix("file://")))
    else:
        path = os.path.join(tempfile.gettempdir(), f"opdeck-store-{os.urandom(8).hex()}")
    for spelling in _spellings(path):
        with contextlib.suppress(UnicodeEncodeError):
            # torch would encode a string as UTF-8, and then open it in the system's code page.
            store = dist.FileStore(spelling.encode("mbcs"), world_size)  # type: ignore[arg-type]
            store.set_timeout(timeout or dist.default_pg_timeout)
            return store
    raise RuntimeError(
        f"torch.distributed cannot open {path}, which Windows' code page cannot encode: "
        f"choose an ASCII path for {'init_method' if url else 'TEMP'}"
    )


def _spellings(path: str) -> Iterator[str]:
    yield path
    # Most drives keep a short ASCII alias for each folder.
    folder, name = os.path.split(path)
    alias = ctypes.create_unicode_buffer(32768)
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetShortPathNameW(folder, alias, len(alias))
    yield os.path.join(alias.value or folder, name)
