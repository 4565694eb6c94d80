import pickle
import sys
from pathlib import Path

from embeddings.training.patch_checks import new
from support import run


def test_patches_come_with_the_tables_and_a_moved_target_is_refused(tmp_path):
    (pickled := tmp_path / "tables.pickle").write_bytes(pickle.dumps(new()))
    run(sys.executable, Path(__file__).with_name("patch_checks.py"), pickled)
