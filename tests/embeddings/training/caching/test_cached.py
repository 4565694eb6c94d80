import sys
from pathlib import Path

import pytest
from support import ROOT, run


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_cached_tables_follow_whole_ones(backend):
    script = Path(__file__).with_name("cached_checks.py")
    done = run(sys.executable, script, DS_ACCELERATOR=backend, PYTHONPATH=ROOT / "tests")
    small, large = (float(line.split()[-1]) for line in done.stdout.splitlines()[-2:])
    assert 0.5 < small < large  # of the lookups, those that needed no copy
