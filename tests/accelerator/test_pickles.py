"""Errors and results cross processes, so their pickles name public packages."""

import pickle

import pytest

from opdeck.accelerator import BackendStatus, BackendUnavailableError, UnsupportedError
from opdeck.backends.cpu import CPUAccelerator
from opdeck.backends.sim import StreamRaceError
from opdeck.integrations.deepspeed import UnsupportedVersionError
from opdeck.testing import RankError


@pytest.mark.parametrize(
    ("value", "package"),
    [
        (BackendStatus(True, False, "why"), "accelerator"),
        (BackendUnavailableError("why"), "accelerator"),
        (UnsupportedError("why"), "accelerator"),
        (CPUAccelerator().HalfTensor, "accelerator"),
        (CPUAccelerator().Event(), "backends.cpu"),
        (StreamRaceError("why"), "backends.sim"),
        (UnsupportedVersionError("why"), "integrations.deepspeed"),
        (RankError("why"), "testing"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_new_pickle_names_the_package(value, package):
    stored = pickle.dumps(value, protocol=2)
    assert f"copdeck.{package}\n{type(value).__name__}\n".encode() in stored
    assert type(pickle.loads(stored)) is type(value)
