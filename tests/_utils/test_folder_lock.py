"""The lock under which saves into one folder take turns."""

import errno
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opdeck._utils.files import locked

fcntl = pytest.importorskip("fcntl")


def test_holders_take_turns_where_only_files_can_be_locked(tmp_path, monkeypatch):
    """So it is between two machines that share a folder over NFS."""
    stock, inside = fcntl.flock, []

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

    monkeypatch.setattr(fcntl, "flock", flock)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(hold, range(60)))
    assert not os.listdir(tmp_path)


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(tmp_path) as is_locked:
        assert not is_locked
    assert not os.listdir(tmp_path)
