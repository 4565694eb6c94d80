import pickle
import sys
from pathlib import Path

from embeddings.training.patch_checks import new
from support import run

from opdeck.embeddings.training.interop.passes_with_inputs import EngineCall


def test_patches_come_with_the_tables_and_a_moved_target_is_refused(tmp_path):
    (pickled := tmp_path / "tables.pickle").write_bytes(pickle.dumps(new()))
    run(sys.executable, Path(__file__).with_name("patch_checks.py"), pickled)


def test_a_keyword_that_a_later_torch_gives_the_engine_is_passed_on():
    args, kwargs = ([], (), False, False, []), {"accumulate_grad": True, "strict": 1}
    call = EngineCall.of(args, {"allow_unreachable": False, **kwargs})
    assert call.run(lambda *args, **kwargs: (args, kwargs)) == ((*args, False), kwargs)
