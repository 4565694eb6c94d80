"""Whole files, files that are in use, and the lock under which saves take turns."""

import errno
import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from file_steps import ON_WINDOWS, in_use

from opdeck._utils.files import atomic_write, locked

if not ON_WINDOWS:
    import fcntl


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "à garder").write_bytes(b"old")
    return path


@pytest.mark.parametrize("how", ["open", "mapped", "on a share"])
def test_a_file_in_use_is_named_and_kept(path, how):
    with (
        in_use(path, how),
        pytest.raises(PermissionError, match=r"à garder.*open or mapped"),
        atomic_write(path) as draft,
    ):
        assert how != "open"  # which is found before any work is done
        draft.write_bytes(b"new")
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(not ON_WINDOWS, reason="other systems replace an open file")
def test_a_brief_reader_is_waited_for(path):
    with atomic_write(path) as draft:
        draft.write_bytes(b"new")
        threading.Timer(0.05, path.open("rb").close).start()
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(not ON_WINDOWS, reason="other systems have no such mark")
def test_a_read_only_file_is_named_and_kept(path):
    path.chmod(stat.S_IREAD)
    with (
        pytest.raises(PermissionError, match="à garder: it is marked read-only"),
        atomic_write(path),
    ):
        pass
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_a_file_system_that_sets_no_modes(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "as exFAT does for anyone but its owner")

    monkeypatch.setattr(type(tmp_path), "chmod", refuse)
    with atomic_write(tmp_path / "x") as draft:
        draft.write_bytes(b"new")
    assert (tmp_path / "x").read_bytes() == b"new"


def test_holders_take_turns_where_only_files_can_be_locked(tmp_path, monkeypatch):
    """So it is between two machines that share a folder over NFS."""
    stock, inside = None if ON_WINDOWS else fcntl.flock, []

    def flock(descriptor, operation):
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            stock(descriptor, operation)

    def hold(number):
        with locked(tmp_path) as is_locked:
            inside.append(number)
            time.sleep(0.002)
            was_alone = inside == [number]
            inside.remove(number)
        return is_locked and was_alone

    if stock:
        monkeypatch.setattr(fcntl, "flock", flock)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(hold, range(60)))
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(ON_WINDOWS, reason="all its file systems have locks")
def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(tmp_path) as is_locked:
        assert not is_locked
    assert not os.listdir(tmp_path)
