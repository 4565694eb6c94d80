"""Running one function on several ranks, each a real process."""

import importlib.util
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from opdeck._utils.files import atomic_write
from opdeck.accelerator import get_accelerator, init_distributed
from opdeck.accelerator.discovery import find_backends

T = TypeVar("T")


class RankError(RuntimeError):
    """A rank of `run_on_ranks` died.

    It is also the `__cause__` of a rank's own exception, and then holds that rank's traceback.
    """


class _Job(NamedTuple):
    folder: Path
    world_size: int
    backend: str | None
    module: str
    module_file: str | None


def run_on_ranks(
    function: Callable[..., T], world_size: int, *args: Any, timeout: float = 300, **kwargs: Any
) -> list[T]:
    """Call `function(*args, **kwargs)` on `world_size` ranks, and return the results by rank.

    Each rank is a new process that has joined the default process group, on the caller's backend
    if that can be found by name. The processes are spawned, so a script must make this call under
    `if __name__ == "__main__":`. The first rank to fail stops the others, and its exception is
    raised here.

    Args:
        function: A function at the top level of a file. Its arguments and result must pickle.
        world_size: The number of ranks.
        timeout: The seconds after which all ranks are stopped.

    Raises:
        RankError: If a rank dies without an exception.
        TimeoutError: If a rank is still running after `timeout`.
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, not {world_size!r}")
    try:
        call = pickle.dumps((function, args, kwargs))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"run_on_ranks needs a top-level function, and arguments that pickle: {error}"
        ) from error
    module = getattr(function, "func", function).__module__  # a partial has its function's
    module_file = getattr(sys.modules.get(module), "__file__", None)
    backend = name if (name := get_accelerator().name) in find_backends() else None
    context = multiprocessing.get_context("spawn")  # OpenMP and device drivers do not survive fork
    with tempfile.TemporaryDirectory(prefix="opdeck-ranks-") as temporary:
        folder = Path(temporary)
        (folder / "call").write_bytes(call)
        job = _Job(folder, world_size, backend, module, module_file)
        ranks = [context.Process(target=_rank_main, args=(job, n)) for n in range(world_size)]
        try:
            for process in ranks:
                process.start()
            _watch(ranks, folder, timeout)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"{n}.result").read_bytes()) for n in range(world_size)]


def _watch(ranks: Sequence[BaseProcess], folder: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    running: dict[object, int] = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        sentinels = [ranks[rank].sentinel for rank in running.values()]
        ended = wait(sentinels, max(0, deadline - time.monotonic()))
        if not ended:
            raise TimeoutError(f"ranks {sorted(running.values())} still ran after {timeout} s")
        for rank in [running.pop(sentinel) for sentinel in ended]:
            ranks[rank].join()
            if not (folder / f"{rank}.result").exists():
                raise _first_failure(ranks, folder)


def _first_failure(ranks: Sequence[BaseProcess], folder: Path) -> BaseException:
    """The failure that came first. The others are usually just its broken connections."""
    for rank, process in enumerate(ranks):
        if process.exitcode is not None and not any(folder.glob(f"{rank}.*")):
            return RankError(f"rank {rank} died with exit code {process.exitcode}")
    failures = [pickle.loads(path.read_bytes()) for path in folder.glob("*.failure")]
    _, rank, trace, pickled = min(failures)
    where = RankError(f"rank {rank} failed:\n{trace}")
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        return where
    error.__cause__ = where
    return error


def _rank_main(job: _Job, rank: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _join(job, rank)
        import_by_file(job.module, job.module_file)
        function, args, kwargs = pickle.loads((job.folder / "call").read_bytes())
        _publish(job.folder / f"{rank}.result", function(*args, **kwargs))
    except BaseException as error:
        moment, trace = time.time(), traceback.format_exc()
        try:
            pickled = b"" if isinstance(error, SystemExit) else pickle.dumps(error)
        except Exception:
            pickled = b""
        _publish(job.folder / f"{rank}.failure", (moment, rank, trace, pickled))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # a clean exit could wait for the other ranks
    # Leaving early would break the connections of a rank that is still at work.
    while len(list(job.folder.glob("*.result"))) < job.world_size:
        time.sleep(0.01)
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(job: _Job, rank: int) -> None:
    size = str(job.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    if sys.platform != "win32":  # where gloo goes by the host's name
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if job.backend:
        os.environ["DS_ACCELERATOR"] = job.backend
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // job.world_size))
    init_distributed(init_method=f"file://{job.folder / 'store'}")


def import_by_file(name: str, file: str | None) -> None:
    """pytest gives test modules names that `import` cannot find."""
    if name in sys.modules or file is None:
        return
    try:
        spec = importlib.util.find_spec(name)
    except ImportError:
        spec = None
    if spec is not None and spec.origin == file:
        return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    package = name
    while package := package.rpartition(".")[0]:  # pickle imports the packages above it too
        sys.modules.setdefault(package, type(sys)(package))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _publish(path: Path, value: object) -> None:
    with atomic_write(path) as draft:
        draft.write_bytes(pickle.dumps(value))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
