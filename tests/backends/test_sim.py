import sys
from pathlib import Path

from support import ROOT, run


def test_the_simulated_device():
    checks = Path(__file__).with_name("sim_checks.py")
    pytest = (sys.executable, "-m", "pytest", "-p", "opdeck.testing.fixtures")
    done = run(*pytest, "-p", "no:cacheprovider", checks, cwd=ROOT, DS_ACCELERATOR="sim")
    assert "skipped" not in done.stdout
