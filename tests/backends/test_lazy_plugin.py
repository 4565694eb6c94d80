"""A real lazy device that opdeck has never heard of, brought by an entry point alone."""

import os
import sys
from pathlib import Path

from support import ROOT, run, run_python

PLUGIN = Path(__file__).with_name("lazy_plugin")
PATH = os.pathsep.join(map(str, (ROOT, ROOT / "tests", PLUGIN)))


def test_it_conforms_trains_and_generates():
    """The quick samples in lazy_checks.py stand for `test_op`, which takes minutes here.

    torch refuses `copy_` from this device into a CPU tensor, which the pinned buffer's test needs.
    """
    plugins = ("-p", "models", "-p", "opdeck.testing.fixtures", "-p", "no:cacheprovider")
    run(
        *(sys.executable, "-m", "pytest", "--noconftest", *plugins),
        *(PLUGIN.with_name("lazy_checks.py"), "--pyargs", "opdeck.testing.conformance"),
        *("-k", "not test_op[ and not test_a_pinned_buffer"),
        cwd=ROOT,
        PYTHONPATH=PATH,
        DS_ACCELERATOR="torchscript",
    )


def test_its_tensors_are_served_though_it_is_not_chosen():
    code = """
        import sys
        import torch
        import lazy_driver, outside_op
        from opdeck._utils.devices import traits_of

        assert "opdeck_lazy" not in sys.modules  # the op is older than the backend
        x = torch.zeros(3, device="lazy")
        assert outside_op.bumped(x).tolist() == [0, 1, 1]
        outside_op.bump_(x)
        assert x.tolist() == [0, 1, 1]

        import opdeck
        assert opdeck.get_accelerator().name == "cpu" and traits_of("lazy").compiles_steps
    """
    run_python(code, PYTHONPATH=PATH, DS_ACCELERATOR=None)
