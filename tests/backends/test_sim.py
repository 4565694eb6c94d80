import sys
from pathlib import Path

from support import ROOT, run


def test_the_simulated_device():
    checks = sorted(Path(__file__).parent.glob("sim_*checks.py"))
    pytest = (sys.executable, "-m", "pytest", "-p", "opdeck.testing.fixtures")
    done = run(*pytest, "-p", "no:cacheprovider", *checks, cwd=ROOT, DS_ACCELERATOR="sim")
    assert "skipped" not in done.stdout
