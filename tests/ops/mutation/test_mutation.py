"""No wrong kernel that changes a result passes the samples. `make test-mutants` runs this."""

from collections import Counter

import pytest
import torch
from ops.mutation.measure import Fate, fates

from opdeck.op_builder import Sample, all_ops

OPS = all_ops()
# Mutants that change some bits and are right to pass, by operator, with the reason.
WITHIN_ROUNDING = {
    "gated_silu": {
        "computes in torch.bfloat16 for that dtype": (
            "It rounds the SiLU and then the product, as torch's own `silu(a) * b` does. Two half"
            " units add up to no more than the one unit that any result is allowed."
        ),
    },
}


@pytest.mark.parametrize("op", OPS)
def test_every_mutant_that_changes_a_result_is_caught(op):
    counts, survivors, expected = Counter(), [], []
    for name in OPS[op].kernel_operators:
        found = fates(OPS[op], name)
        counts.update(found.values())
        survivors += [(name, mutant) for mutant, fate in found.items() if fate is Fate.SURVIVED]
        expected += [(name, mutant) for mutant in WITHIN_ROUNDING.get(name, ())]
    assert survivors == expected
    assert counts[Fate.QUICK] > 4 * counts[Fate.FULL]


def test_poor_samples_let_mutants_survive(monkeypatch):
    """The control. It is the drawn calls that show these mutants to be wrong."""
    poor = Sample("norm", (torch.randn(2, 16), None, None, 1e-5, False))
    monkeypatch.setattr("ops.mutation.measure._samples", lambda builder, quick: [poor])
    found = fates(OPS["norm"], "norm")
    assert found["takes rms for True"] is Fate.QUICK
    for mutant in (
        "takes eps for 1e-05",
        "takes weight for None",
        "ignores the strides of x",
        "leaves x unread past a multiple of 16 in dimension -1",
        "accumulates in torch.bfloat16 for that dtype",
    ):
        assert found[mutant] is Fate.SURVIVED, mutant
