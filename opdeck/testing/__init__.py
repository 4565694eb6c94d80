"""Tools for testing backends, and code that runs on them. Importing this needs no pytest.

`opdeck.testing.fixtures` is a pytest plugin, and `opdeck.testing.conformance` is a test suite.
"""

from opdeck._utils.pickles import pin_module

from .ranks import RankError, run_on_ranks

__all__ = ["RankError", "run_on_ranks"]

pin_module(__name__)
