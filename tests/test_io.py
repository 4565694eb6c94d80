import errno
import os

import pytest
import torch

from opdeck.io import AsyncFiles, locked_empty


@pytest.fixture(params=[True, False], ids=["direct", "cached"])
def files(request):
    with AsyncFiles(threads=3, block_size=8192, direct=request.param) as opened:
        yield opened


@pytest.mark.parametrize("size", [0, 1, 4096, 100_003])
@pytest.mark.parametrize("offset", [0, 5, 8192])
def test_a_file_holds_the_tensors_bytes(files, tmp_path, size, offset):
    values, path = torch.randint(256, (size + 1,), dtype=torch.uint8)[1:], tmp_path / "é x.bin"
    for source in (values, locked_empty(size, dtype=torch.uint8).copy_(values)):
        files.write(source, path, offset).wait()
        assert path.read_bytes()[offset:] == values.numpy().tobytes()
        files.read(source.clone().zero_(), path, offset)
        files.read(back := locked_empty(size, dtype=torch.uint8), path, offset)
        assert files.wait() == 2 and back.equal(values)


def test_strided_tensors_move_as_their_values(files, tmp_path):
    x, back = torch.randn(70, 90).T, torch.zeros(90, 140)[:, ::2]
    files.write(x, tmp_path / "x").wait()
    files.read(back, tmp_path / "x").wait()
    assert back.equal(x) and (tmp_path / "x").read_bytes() == x.numpy().tobytes()


def test_a_write_keeps_the_rest_of_the_file(files, tmp_path):
    (path := tmp_path / "x").write_bytes(b"a" * 20_000)
    files.write(torch.zeros(1024), path, 4096).wait()
    assert path.read_bytes() == b"a" * 4096 + bytes(4096) + b"a" * (20_000 - 8192)


def test_a_short_or_missing_file_is_named_and_nothing_is_read(files, tmp_path):
    (tmp_path / "short").write_bytes(bytes(399))
    x = torch.ones(100)
    with pytest.raises(OSError, match=r"400 bytes are needed, and it has 399.*short"):
        files.read(x, tmp_path / "short")
    with pytest.raises(FileNotFoundError, match="absent"):
        files.read(x, tmp_path / "absent")
    assert x.eq(1).all() and files.wait() == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_a_full_disk_is_named_and_the_other_transfers_finish(files, tmp_path):
    before, x = len(os.listdir("/dev/fd")), torch.randn(10_000)
    files.write(x, "/dev/full")
    files.write(x, tmp_path / "x")
    with pytest.raises(OSError, match="/dev/full") as caught:
        files.wait()
    assert caught.value.errno == errno.ENOSPC
    assert (tmp_path / "x").read_bytes() == x.numpy().tobytes()
    assert files.wait() == 0 and len(os.listdir("/dev/fd")) == before


def test_refusals(files, tmp_path):
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    for tensor, offset, message in (
        (freed, 0, "freed"),
        (torch.ones(2, device="meta"), 0, "with values"),
        (torch.ones(2), -1, "negative"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            files.write(tensor, tmp_path / "x", offset)
    assert not list(tmp_path.iterdir())
