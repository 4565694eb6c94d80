import errno
import gc
import multiprocessing
import os
import resource
import signal
import threading
import time
import weakref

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


def test_a_finished_transfer_frees_its_tensor_without_the_garbage_collector(files, tmp_path):
    x = torch.ones(10_000)
    memory = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        files.write(x, tmp_path / "x")
        del x
        files.close()
        assert memory() is None
    finally:
        gc.enable()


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


@pytest.fixture
def gate(monkeypatch):
    """Holds every write back until it is set."""
    opened, write = threading.Event(), os.pwritev

    def held(*args):
        assert opened.wait(30)
        return write(*args)

    monkeypatch.setattr(os, "pwritev", held)
    yield opened
    opened.set()


def test_a_descriptor_may_be_closed_before_the_wait(files, gate, tmp_path):
    x = torch.randn(20_000)
    with open(tmp_path / "mine", "wb") as mine:
        files.write(x, number := mine.fileno())
    with open(tmp_path / "next", "wb") as following:
        assert following.fileno() == number
        gate.set()
        files.wait()
    assert (tmp_path / "mine").read_bytes() == x.numpy().tobytes()
    assert (tmp_path / "next").read_bytes() == b""


def test_a_file_opened_for_appending_is_read_but_not_written(files, tmp_path):
    (path := tmp_path / "log").write_bytes(b"abcd")
    with open(path, "a+b") as log:
        before = len(os.listdir("/dev/fd"))
        with pytest.raises(OSError, match=r"open for appending.*log"):
            files.write(torch.ones(9000), log.fileno())
        files.read(back := torch.zeros(3, dtype=torch.uint8), log.fileno(), 1).wait()
        assert len(os.listdir("/dev/fd")) == before
    assert bytes(back.tolist()) == b"bcd" and path.read_bytes() == b"abcd"


def test_more_transfers_than_the_process_has_descriptors(files, gate, tmp_path):
    limits, x = resource.getrlimit(resource.RLIMIT_NOFILE), torch.randn(600, 1024)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) * 2 + 64, limits[1]))
    try:
        threading.Timer(0.2, gate.set).start()
        for row, values in enumerate(x):
            files.write(values, tmp_path / "x", row * 4096)
        assert files.wait() == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (tmp_path / "x").read_bytes() == x.numpy().tobytes()


def exit_code_of_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(20)
    process.kill()
    return process.exitcode


def test_a_forked_child_finishes_inherited_transfers_and_makes_its_own(files, gate, tmp_path):
    x, back = torch.randn(20_000), torch.zeros(20_000)

    def child():
        assert files.wait() == 1
        files.read(back, tmp_path / "parent").wait()
        files.write(back, tmp_path / "child")
        files.close()

    files.write(x, tmp_path / "parent")
    threading.Timer(0.2, gate.set).start()
    assert exit_code_of_fork(child) == 0
    assert files.wait() == 1 and (tmp_path / "child").read_bytes() == x.numpy().tobytes()


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_killed_writer_leaves_only_what_it_wrote(tmp_path, is_direct, is_aligned):
    values = locked_empty(2 * 10_240 + 1).copy_(torch.rand(2 * 10_240 + 1) + 1)
    first, second = (values[:-1] if is_aligned else values[1:]).chunk(2)
    path, write = tmp_path / "x", os.pwritev

    def dying(descriptor, buffers, offset):
        """Stalls in the first tensor, long enough for every later block to overtake."""
        if offset == 8192:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, [buffers[0][:8192]], offset)

    def writer():
        os.pwritev = dying
        with AsyncFiles(threads=3, block_size=8192, direct=is_direct) as files:
            files.write(first, path)
            files.write(second, path, first.nbytes)

    assert exit_code_of_fork(writer) == -signal.SIGKILL
    assert path.read_bytes() == first.numpy().tobytes()[:8192]
    with AsyncFiles() as files, pytest.raises(OSError, match="too short"):
        files.read(torch.empty_like(first), path)


def test_nothing_is_written_past_a_write_that_failed(files, gate, tmp_path, monkeypatch):
    write = os.pwritev

    def failing(descriptor, buffers, offset):
        if offset == 0 and gate.wait(30):
            raise OSError(errno.EIO, "the disk failed")
        return write(descriptor, buffers, offset)

    monkeypatch.setattr(os, "pwritev", failing)
    transfers = [files.write(torch.ones(4096), tmp_path / "x", at) for at in (0, 16_384)]
    gate.set()
    for transfer in transfers:
        with pytest.raises(OSError, match="the disk failed"):
            transfer.wait()
    assert (tmp_path / "x").read_bytes() == b""
