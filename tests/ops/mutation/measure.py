"""Runs the harness on every mutant. As a script, it prints the figures of the ops that it is given.

PYTHONPATH=tests python -m ops.mutation.measure [OP...]
"""

import sys
from collections import Counter
from enum import Enum
from functools import cache, cached_property
from unittest.mock import patch

import torch
from ops.mutation.drawn_calls import drawn_calls
from ops.mutation.mutants import mutants_of

from opdeck._utils.tensors import tensors_in
from opdeck.op_builder import Kernel, all_ops
from opdeck.op_builder.selection.harness import check_sample, copy_arguments, results, samples_of
from opdeck.op_builder.selection.harness.tolerance import Tolerance


class Fate(Enum):
    QUICK = "caught by the quick samples"
    FULL = "caught by the rest"
    SURVIVED = "survived"
    HARMLESS = "changed no result"


class Call:
    def __init__(self, operator, args):
        self.operator, self.args = operator, args

    def is_changed_by(self, mutant):
        """In any bit. This owes nothing to the harness's tolerance."""
        if not mutant.may_differ(self.args):
            return False
        try:
            found = self._results(mutant.function)
        except Exception:
            if mutant.may_raise:
                return True
            raise
        return not all(map(_is_same, found, self._right))

    @cached_property
    def _right(self):
        return self._results(self.operator.on_reference)

    def _results(self, function):
        args = copy_arguments(self.args)
        return tensors_in([function(*args), args])


def _is_same(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bool(
        ((a == b) | (a.isnan() & b.isnan())).all()
    )


def fates(builder, name):
    """The fate of each mutant of one operator, by the mutant's name."""
    operator = builder.kernel_operators[name]
    quick, full = (
        [(s, Call(operator, s.args)) for s in _samples(builder, is_quick) if s.operator == name]
        for is_quick in (True, False)
    )

    @cache
    def drawn():
        return [Call(operator, args) for args in drawn_calls(builder)[name]]

    def fate(mutant):
        is_changed = False
        for caught, samples in ((Fate.QUICK, quick), (Fate.FULL, full)):
            for sample, call in samples:
                if call.is_changed_by(mutant):
                    is_changed = True
                    if _fails(builder, mutant, sample):
                        return caught
        if is_changed or any(call.is_changed_by(mutant) for call in drawn()):
            return Fate.SURVIVED
        return Fate.HARMLESS

    mutants = mutants_of(builder, operator, [sample.args for sample, _ in quick])
    with patch.object(results, "Tolerance", _once_for_each_sample()):
        return {mutant.name: fate(mutant) for mutant in mutants}


def _once_for_each_sample():
    """To fail a result, the harness widens its tolerance as far as it goes, which takes dozens of
    runs of the reference. That depends on the sample alone, so all mutants share one."""
    known = {}

    class Shared(Tolerance):
        def widening(self, index, dtype):
            yield next(super().widening(index, dtype))
            yield self.widest(index, dtype)

        @cache  # noqa: B019
        def widest(self, index, dtype):
            *_, last = super().widening(index, dtype)
            return last

    def tolerance(rule, reference, args, expected):
        return known.setdefault(id(args), Shared(rule, reference, args, expected))

    return tolerance


@cache
def _samples(builder, quick):
    return list(samples_of(builder, quick))


def _fails(builder, mutant, sample):
    try:
        check_sample(builder, Kernel("mutant", {sample.operator: mutant.function}), sample)
    except Exception as error:  # a kernel that raises is set aside too
        if isinstance(error, AssertionError) or mutant.may_raise:
            return True
        raise
    return False


def main(names):
    torch.set_num_threads(1)
    total = Counter()
    for op, builder in all_ops().items():
        if names and op not in names:
            continue
        counts = Counter()
        for name in builder.kernel_operators:
            for mutant, fate in fates(builder, name).items():
                counts[fate] += 1
                if fate is not Fate.QUICK:
                    print(f"  {fate.value}: {name} {mutant}")
        print(f"{op}: {_summary(counts)}", flush=True)
        total += counts
    print(f"in all: {_summary(total)}")


def _summary(counts):
    return f"{counts.total()} mutants, " + ", ".join(f"{counts[f]} {f.value}" for f in Fate)


if __name__ == "__main__":
    main(sys.argv[1:])
