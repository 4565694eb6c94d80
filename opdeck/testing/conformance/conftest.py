import pytest


def pytest_configure(config: pytest.Config) -> None:
    """Only a root conftest.py may name its plugins in `pytest_plugins`."""
    config.pluginmanager.import_plugin("opdeck.testing.fixtures")
    config.pluginmanager.import_plugin("opdeck.testing.conformance.summary")
