"""A pytest plugin for device-agnostic tests: `pytest -p opdeck.testing.fixtures`.

- The fixtures `accelerator` and `device`.
- `@pytest.mark.needs("bf16", "graphs")` skips a test where the device lacks a capability.
- `@pytest.mark.ranks(2)` runs a test's body in that many processes, in one process group. It
  skips the test where there are too few devices or no collectives, and takes a `timeout`.
"""

import inspect
import pickle
from typing import NamedTuple

import pytest
import torch

from opdeck.accelerator import Accelerator, UnsupportedError, get_accelerator

from .ranks import import_by_file, run_on_ranks

# Each rank makes these for itself. Other fixtures' values are pickled.
_MADE_ON_RANK = {
    "accelerator": get_accelerator,
    "device": lambda: torch.device(get_accelerator().current_device_name()),
}


class _Ranks(NamedTuple):
    """The arguments of the `ranks` marker."""

    n: int
    timeout: float = 300


@pytest.fixture
def accelerator() -> Accelerator:
    """The accelerator that DS_ACCELERATOR or detection chose."""
    return get_accelerator()


@pytest.fixture
def device(accelerator: Accelerator) -> torch.device:
    """Its current device."""
    return torch.device(accelerator.current_device_name())


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(*capabilities): skip where the device lacks one")
    config.addinivalue_line("markers", "ranks(n, timeout=300): run the test on n ranks")


def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("needs"):
        for capability in marker.args:
            if not get_accelerator().supports(capability):
                pytest.skip(f"{get_accelerator().name} does not support {capability}")
    if ranks := item.get_closest_marker("ranks"):
        _skip_unless_ranks_can_run(_Ranks(*ranks.args, **ranks.kwargs).n)


def _skip_unless_ranks_can_run(count: int) -> None:
    current = get_accelerator()
    try:
        can_share_a_device = current.communication_backend_name() == "gloo"
    except UnsupportedError:
        pytest.skip(f"{current.name} does not support collectives")
    if not can_share_a_device and current.device_count() < count:
        pytest.skip(f"{current.name} has fewer than {count} devices")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    ranks = pyfuncitem.get_closest_marker("ranks")
    if ranks is None:
        return None
    test, module = pyfuncitem.obj, pyfuncitem.module
    names = [name for name in inspect.signature(test).parameters if name in pyfuncitem.funcargs]
    own = [name for name in names if name in _MADE_ON_RANK]
    call = pickle.dumps((test, {n: pyfuncitem.funcargs[n] for n in names if n not in own}))
    where = (module.__name__, module.__file__)
    count, timeout = _Ranks(*ranks.args, **ranks.kwargs)
    for skipped in run_on_ranks(_run_test, count, where, call, own, timeout=timeout):
        if skipped is not None:
            pytest.skip(skipped)
    return True


def _run_test(where: tuple[str, str], call: bytes, own: list[str]) -> str | None:
    import_by_file(*where)
    test, arguments = pickle.loads(call)
    made = {name: _MADE_ON_RANK[name]() for name in own}
    try:
        test(**arguments, **made)
    except pytest.skip.Exception as skip:
        return str(skip.msg)
    return None
