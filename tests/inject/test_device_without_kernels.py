import sys
from pathlib import Path

from support import ROOT, run


def test_it_is_never_slower_than_stock():
    checks = Path(__file__).with_name("device_checks.py")
    pytest = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
    assert "skipped" not in run(*pytest, checks, cwd=ROOT, DS_ACCELERATOR="sim").stdout
