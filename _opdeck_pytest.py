"""The conformance suite's option, which pytest must know before it has found the suite.

pytest loads this in every run, so it lives outside `opdeck`, whose import brings in torch.
"""

from __future__ import annotations

import pytest

_SUITE = "opdeck.testing.conformance"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("opdeck").addoption(
        "--conformance-json",
        metavar="FILE",
        help=f"write the table of {_SUITE} as JSON; {_SUITE}.summary documents the keys",
    )


def pytest_configure(config: pytest.Config) -> None:
    """xdist's controller collects nothing, so the suite's conftest.py never reaches it."""
    paths = getattr(config, "args", ())  # pytest 7 has none under --help
    if config.option.conformance_json or any(path.startswith(_SUITE) for path in paths):
        config.pluginmanager.import_plugin(f"{_SUITE}.summary")
