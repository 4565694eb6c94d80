import contextlib
import errno
import os
import pty
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import filelock
import pytest
import torch

from opdeck.op_builder import KernelError, KernelFallbackWarning, Target
from opdeck.op_builder.build import cpp, isa

X = torch.tensor([1.0, 2.0])
x86_only = pytest.mark.skipif(isa.architecture() != "x86_64", reason="needs x86 levels")


def loads_natively(shop):
    op = shop.builder().load()
    return op.kernel.name == "cpp" and op.scale(X).tolist() == [2, 4]


def test_a_header_change_rebuilds_and_no_change_runs_no_compiler(shop):
    assert loads_natively(shop) and loads_natively(shop)
    assert shop.compilations == 1
    shop.write("factor.h", "constexpr float kFactor = 1 + 1;")
    assert loads_natively(shop)
    assert shop.compilations == 2


def test_another_compiler_rebuilds_and_another_torch_does_not(shop, monkeypatch):
    assert loads_natively(shop)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert loads_natively(shop) and shop.compilations == 1
    shop.set_compiler("# a newer release")
    assert loads_natively(shop) and shop.compilations == 2


def test_a_builder_killed_while_compiling_leaves_no_obstacle(shop):
    hang = shop.root / "hang"
    hang.touch()
    shop.set_compiler(f'for o; do :; done; [ -f "{hang}" ] && echo part > "$o" && sleep 600')
    command = shop.command()
    command["env"] = {**command["env"], "TMPDIR": str(shop.root)}
    process = subprocess.Popen(**command, start_new_session=True)
    try:
        while not list(shop.root.glob("*/library.so")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()  # its compiler lives on, and must not hold the lock
        process.wait()
        hang.unlink()
        assert loads_natively(shop)
    finally:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("locks_work", [True, False])
def test_several_processes_load_one_cold_op(shop, locks_work):
    no_locks = "import fcntl; fcntl.flock = lambda *args: None"
    if not locks_work:  # every compiler waits until all three run
        shop.set_compiler(f'while [ "$(wc -l < "{shop.log}")" -lt 3 ]; do sleep 0.05; done')
    command = shop.command("" if locks_work else no_locks)
    processes = [subprocess.Popen(**command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["cpp\n"] * 3
    assert shop.compilations == (1 if locks_work else 3)


@pytest.mark.parametrize("keep", [0, 5000])
def test_a_truncated_library_is_rebuilt(shop, keep):
    library = cpp.recipe(shop.builder(), isa.all_levels()[-1]).build_into(shop.cache)
    os.truncate(library, keep)
    assert loads_natively(shop) and shop.compilations == 2


@x86_only
def test_a_library_for_a_better_processor_is_never_loaded(shop, monkeypatch):
    avx512 = next(level for level in isa.all_levels() if level.name == "avx512")
    library = cpp.recipe(shop.builder(), avx512).build_into(shop.cache)
    monkeypatch.setattr(isa, "_host_features", lambda: frozenset({"avx2"}))
    monkeypatch.delenv("OPDECK_CPU_ISA")
    monkeypatch.setenv("CXX", "absent")
    with pytest.warns(KernelFallbackWarning):
        assert shop.builder().kernel().name == "reference"
    assert str(library) not in Path("/proc/self/maps").read_text()
    monkeypatch.setenv("OPDECK_CPU_ISA", "avx512")
    with pytest.raises(KernelError, match="not one of: avx2, baseline"):
        shop.builder().kernel()


def test_an_environment_that_is_not_activated(shop):
    command = shop.command()
    command["env"] = {**command["env"], "PATH": os.defpath}
    for name in ("CXX", "VIRTUAL_ENV"):
        command["env"].pop(name, None)
    assert subprocess.check_output(**command, text=True) == "cpp\n"


def test_a_warm_read_only_cache_needs_no_compiler(shop):
    assert loads_natively(shop)
    command = shop.command(
        # Permissions do not bind root, so every write is refused here instead.
        "import os, sys, opdeck.op_builder\n"
        "def refuse(event, args):\n"
        "    writes = event == 'open' and args[2] & (os.O_WRONLY | os.O_RDWR)\n"
        "    if writes or event in ('os.mkdir', 'os.utime', 'os.rename', 'subprocess.Popen'):\n"
        "        raise PermissionError(event)\n"
        "sys.addaudithook(refuse)"
    )
    del command["env"]["CXX"]
    command["env"]["PATH"] = ""
    done = subprocess.run(**command, capture_output=True, text=True)
    assert done.stdout == "cpp\n" and "opdeck" not in done.stderr


def test_a_cache_that_cannot_be_written_still_builds(shop):
    shop.cache.write_text("a file stands where the folder should")
    assert loads_natively(shop)


def test_a_file_system_without_locks(shop, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOLCK, "no locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert loads_natively(shop) and len(shop.libraries) == 1


@pytest.mark.parametrize("cause", ["was not found", "the compiler's own words"])
def test_without_a_working_compiler(shop, monkeypatch, cause):
    monkeypatch.delenv("OPDECK_CPU_ISA")
    shop.set_compiler(f'echo "{cause}" >&2; exit 1')
    if cause == "was not found":
        shop.compiler.unlink()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            op = shop.builder().load()
            assert op.kernel.name == "reference" and op.scale(X).tolist() == [2, 4]
    assert [str(warning.message).count(cause) for warning in caught] == [1]

    monkeypatch.setenv("OPDECK_KERNELS", "native")
    with pytest.raises(KernelError, match=cause):
        shop.builder().load()
    with pytest.raises(KernelError, match=cause):
        op.scale(X)


def test_old_unused_builds_are_dropped(shop):
    old, recent, foreign = (
        shop.cache / name
        for name in (f"scale-avx2-{'0' * 24}", f"scale-avx2-{'1' * 24}", "scale-x")
    )
    for folder in (old, recent, foreign):
        folder.mkdir(parents=True)
        os.utime(folder, (0, time.time() if folder is recent else 0))
    assert loads_natively(shop)
    assert [folder.exists() for folder in (old, recent, foreign)] == [False, True, True]


def test_progress_shows_on_a_terminal_only(shop, monkeypatch, capsys):
    assert loads_natively(shop) and capsys.readouterr() == ("", "")
    shop.set_compiler("# forces a rebuild")
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, open(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        assert loads_natively(shop)
        assert b"building scale for baseline" in screen.read(1000)


@pytest.mark.parametrize("stage", ["compiling", "waiting for the lock", "importing", "checking"])
def test_a_time_limit_propagates_and_the_next_call_chooses_afresh(shop, stage):
    def time_is_up(number, frame):
        raise TimeoutError("the caller's limit")

    (first := shop.root / "first time").touch()
    ring = (
        "import os, signal, threading, time\n"
        "def ring():\n"
        f"    if os.path.exists({str(first)!r}):\n"
        "        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)\n"
        "        time.sleep(0.2)\n"
    )
    technology = "python" if stage in ("importing", "checking") else "cpp"
    call = "ring()" if stage == "importing" else ""
    shop.write("python_kernel.py", f"{ring}{call}\ndef scale(x):\n    ring()\n    return x * 2")
    target = Target("test", "cpu", (technology, "reference"))
    before = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with contextlib.ExitStack() as stack:
            if stage == "compiling":
                shop.set_compiler(f'[ -f "{first}" ] && kill -USR1 {os.getpid()} && exec sleep 9')
            elif stage == "waiting for the lock":
                folder = shop.cache / cpp.recipe(shop.builder(), isa.all_levels()[-1]).folder_name
                folder.mkdir(parents=True)
                stack.enter_context(filelock.FileLock(folder / "lock"))
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            builder = shop.builder(target)
            with pytest.raises(TimeoutError, match="the caller's limit"):
                builder.kernel()
        first.unlink()
        assert builder.kernel().name == technology
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_cache_that_cannot_be_searched_still_builds(shop, monkeypatch):
    # Permissions do not bind root, but the limit on a name's length does.
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(shop.root / ("x" * 300)))
    assert loads_natively(shop)
