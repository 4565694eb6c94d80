"""The markers of `opdeck.testing.fixtures`. test_conformance.py runs them in a real session."""

from types import SimpleNamespace

import pytest

from opdeck.accelerator import TorchAccelerator
from opdeck.testing import fixtures


def test_ranks_are_skipped_on_a_device_without_collectives(monkeypatch):
    class Alone(TorchAccelerator):
        name = device_type = "alone"

    monkeypatch.setattr(fixtures, "get_accelerator", Alone)
    marker = SimpleNamespace(args=(2,), kwargs={})
    item = SimpleNamespace(iter_markers=lambda name: [], get_closest_marker=lambda name: marker)
    with pytest.raises(pytest.skip.Exception, match="alone does not support collectives"):
        fixtures.pytest_runtest_setup(item)
