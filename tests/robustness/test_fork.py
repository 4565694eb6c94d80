import shutil

import pytest
from support import ROOT, run_python

from opdeck.op_builder import all_ops
from opdeck.op_builder.build import cache, cpp
from opdeck.op_builder.build.isa import runnable_levels

LOADER = """
    import sys, torch
    from robustness.calls import check_every_op

    class Checks(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.utils.data.get_worker_info().id, set(check_every_op().values())

    torch.set_num_threads(2)
    torch.randn(1 << 20).sum()  # starts the threads that a fork leaves behind
    if sys.argv[1] == "parent":
        check_every_op()
    loader = torch.utils.data.DataLoader(
        Checks(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=300
    )
    assert list(loader) == [[0, {"cpp"}], [1, {"cpp"}]]
    if sys.argv[1] == "workers":
        assert set(check_every_op().values()) == {"cpp"}
"""


@pytest.mark.parametrize("first", ["parent", "workers"])
def test_forked_workers_get_right_values_whoever_loads_the_kernels(first, tmp_path):
    for builder in all_ops().values():  # built, but not yet checked against the reference
        built = cpp.recipe(builder, runnable_levels()[0]).build_into(cache.cache_root()).parent
        shutil.copytree(built, tmp_path / built.name)
    run_python(LOADER, first, PYTHONPATH=ROOT / "tests", OPDECK_CACHE_DIR=tmp_path)
