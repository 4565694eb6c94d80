import sys

from support import ROOT, run


def test_it_learns_resumes_and_keeps_its_auc_in_int4():
    lines = run(sys.executable, ROOT / "examples" / "dlrm.py").stdout.splitlines()
    early, trained, served = (float(line.split()[-1]) for line in lines)
    assert early < trained and trained > 0.85 and abs(served - trained) < 0.005
