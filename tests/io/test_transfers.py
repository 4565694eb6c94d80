import contextlib
import errno
import gc
import multiprocessing
import os
import threading
import time
import weakref

import pytest
import torch
from file_steps import ON_WINDOWS

from opdeck.integrations.deepspeed.extensions.files import aio_handle
from opdeck.io import AsyncFiles, locked_empty
from opdeck.io.system import calls


def open_descriptors():
    count = 0
    for descriptor in range(1024):
        with contextlib.suppress(OSError):
            count += bool(os.fstat(descriptor))
    return count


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


def test_a_transfer_that_nobody_waits_for_keeps_no_later_tensor_alive(files, tmp_path):
    files.write(torch.ones(1), tmp_path / "earlier")
    x = torch.ones(10_000)
    memory = weakref.ref(x.untyped_storage())
    files.write(x, tmp_path / "x").wait()
    del x
    assert memory() is None


def test_locked_empty_takes_a_shape_as_torch_empty_does():
    assert locked_empty(torch.Size([2, 3])).shape == locked_empty(2, 3).shape == (2, 3)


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


@pytest.mark.skipif(
    ON_WINDOWS or not os.path.exists("/dev/full"), reason="needs Linux's full device"
)
def test_a_full_disk_is_named_and_the_other_transfers_finish(files, tmp_path):
    before, x = open_descriptors(), torch.randn(10_000)
    files.write(x, "/dev/full")
    files.write(x, tmp_path / "x")
    with pytest.raises(OSError, match="/dev/full") as caught:
        files.wait()
    assert caught.value.errno == errno.ENOSPC
    assert (tmp_path / "x").read_bytes() == x.numpy().tobytes()
    assert files.wait() == 0 and open_descriptors() == before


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
    """Holds every transfer back until it is set."""
    opened, write = threading.Event(), calls.move_some

    def held(*args):
        assert opened.wait(30)
        return write(*args)

    monkeypatch.setattr(calls, "move_some", held)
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


def test_a_descriptor_keeps_its_position_and_its_text_mode_changes_no_byte(files, tmp_path):
    x = torch.tensor(list(b"\n\r\n\x1a" * 5000), dtype=torch.uint8)
    descriptor = os.open(tmp_path / "x", os.O_RDWR | os.O_CREAT)
    try:
        os.write(descriptor, b"abc")
        files.write(x, descriptor, 4096).wait()
        files.read(back := torch.empty_like(x), descriptor, 4096).wait()
        assert back.equal(x) and os.lseek(descriptor, 0, os.SEEK_CUR) == 3
    finally:
        os.close(descriptor)
    assert (tmp_path / "x").read_bytes() == b"abc".ljust(4096, b"\0") + x.numpy().tobytes()


def test_a_descriptor_gives_no_more_access_than_it_has(files, tmp_path):
    (path := tmp_path / "kept").write_bytes(b"abcd")
    for mode, transfer in (("rb", files.write), ("ab", files.read)):
        with open(path, mode) as file, pytest.raises(OSError, match="kept") as caught:
            transfer(torch.zeros(1), file.fileno()).wait()
        assert caught.value.errno == errno.EBADF
    assert path.read_bytes() == b"abcd"


def test_deepspeeds_handle_takes_paths_and_descriptors(tmp_path):
    handle, path = aio_handle(), tmp_path / "swap é"
    x = handle.new_cpu_locked_tensor(3000, torch.empty(0)).normal_()
    with open(path, "wb") as file:
        handle.async_pwrite(x, fd=file.fileno(), file_offset=4096)
    assert handle.wait() == 1
    assert handle.sync_pread(back := torch.empty_like(x), str(path), 4096) == 1 and back.equal(x)


def test_a_write_larger_than_one_system_call(files, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "_LARGEST_CALL", 4096)
    x = locked_empty(30_001).normal_()
    files.write(x, tmp_path / "x").wait()
    files.read(back := torch.empty_like(x), tmp_path / "x").wait()
    assert back.equal(x) and (tmp_path / "x").read_bytes() == x.numpy().tobytes()


def test_an_offset_beyond_32_bits(tmp_path):
    x, offset = torch.randn(3000), 2**32 + 4096
    with AsyncFiles() as files:
        files.write(x, path := tmp_path / "sparse", offset).wait()
        files.read(back := torch.empty_like(x), path, offset).wait()
    assert back.equal(x) and path.stat().st_size == offset + x.nbytes
    path.unlink()


def test_a_file_that_shrinks_under_a_read_is_named(files, gate, tmp_path):
    (path := tmp_path / "shrunk").write_bytes(bytes(8192))
    transfer = files.read(torch.empty(2048), path)
    path.write_bytes(b"")
    gate.set()
    with pytest.raises(OSError, match=r"ends at byte 0.*shrunk"):
        transfer.wait()


@pytest.mark.skipif(not ON_WINDOWS, reason="other systems ignore the offset")
def test_windows_writes_at_the_offset_of_a_file_opened_for_appending(files, tmp_path):
    (path := tmp_path / "log").write_bytes(b"abcd")
    with open(path, "ab") as log:
        files.write(torch.zeros(2, dtype=torch.uint8), log.fileno(), 1).wait()
    assert path.read_bytes() == b"a\0\0d"


@pytest.mark.skipif(ON_WINDOWS, reason="Windows keeps the offset")
def test_a_file_opened_for_appending_is_read_but_not_written(files, tmp_path):
    (path := tmp_path / "log").write_bytes(b"abcd")
    with open(path, "a+b") as log:
        before = open_descriptors()
        with pytest.raises(OSError, match=r"open for appending.*log"):
            files.write(torch.ones(9000), log.fileno())
        files.read(back := torch.zeros(3, dtype=torch.uint8), log.fileno(), 1).wait()
        assert open_descriptors() == before
    assert bytes(back.tolist()) == b"bcd" and path.read_bytes() == b"abcd"


@pytest.fixture
def descriptor_limit(monkeypatch):
    few = open_descriptors() * 2 + 64
    if ON_WINDOWS:  # its own limit cannot be lowered
        monkeypatch.setattr(calls, "most_descriptors", lambda: few)
        yield few
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (few, limits[1]))
    yield few
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_transfers_than_the_process_has_descriptors(files, gate, tmp_path, descriptor_limit):
    x = torch.randn(2 * descriptor_limit, 1024)
    threading.Timer(0.2, gate.set).start()
    for row, values in enumerate(x):
        files.write(values, tmp_path / "x", row * 4096)
        assert row % 16 or open_descriptors() < descriptor_limit
    assert files.wait() == len(x)
    assert (tmp_path / "x").read_bytes() == x.numpy().tobytes()


def exit_code_of_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(20)
    process.kill()
    return process.exitcode


@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no fork")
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
def test_a_killed_writer_leaves_only_what_it_wrote(tmp_path, monkeypatch, is_direct, is_aligned):
    values = locked_empty(2 * 10_240 + 1).copy_(torch.rand(2 * 10_240 + 1) + 1)
    first, second = (values[:-1] if is_aligned else values[1:]).chunk(2)
    path, left, write = tmp_path / "x", tmp_path / "left by a kill", calls.move_some

    def stalling(descriptor, memory, offset, is_read):
        """Stalls in the first tensor, long enough for every later block to overtake."""
        if offset == 8192:
            time.sleep(0.3)
            left.write_bytes(path.read_bytes())
        return write(descriptor, memory[:8192], offset, is_read)

    monkeypatch.setattr(calls, "move_some", stalling)
    with AsyncFiles(threads=3, block_size=8192, direct=is_direct) as files:
        files.write(first, path)
        files.write(second, path, first.nbytes)
    assert left.read_bytes() == first.numpy().tobytes()[:8192]
    with AsyncFiles() as files, pytest.raises(OSError, match="too short"):
        files.read(torch.empty_like(first), left)


def test_nothing_is_written_past_a_write_that_failed(files, gate, tmp_path, monkeypatch):
    write = calls.move_some

    def failing(descriptor, memory, offset, is_read):
        if offset == 0 and gate.wait(30):
            raise OSError(errno.EIO, "the disk failed")
        return write(descriptor, memory, offset, is_read)

    monkeypatch.setattr(calls, "move_some", failing)
    transfers = [files.write(torch.ones(4096), tmp_path / "x", at) for at in (0, 16_384)]
    gate.set()
    for transfer in transfers:
        with pytest.raises(OSError, match="the disk failed"):
            transfer.wait()
    assert (tmp_path / "x").read_bytes() == b""
