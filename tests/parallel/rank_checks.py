"""Runs many checks in one group of real processes, and reports each as a test of its own.

Starting ranks costs seconds, and a check costs milliseconds.
"""

import functools
import os
import sys
import traceback
from unittest import mock

import pytest

from opdeck.testing import run_on_ranks


class RankChecks:
    """A test module's checks. It must be the module's `checks`, so that the ranks can find it."""

    def __init__(self, module):
        self.module = module
        self.calls = {}  # by world size, then by label

    def on(self, *world_sizes, each=None):
        """Decorates a check that every rank runs; with `each`, once for each of those cases."""

        def register(function):
            cases = each if isinstance(each, dict) else {str(case): case for case in each or ()}
            calls = {
                f"{function.__name__}({label})": functools.partial(function, case)
                for label, case in cases.items()
            } or {function.__name__: function}
            for size in world_sizes:
                self.calls.setdefault(size, {}).update(calls)
            return function

        return register

    def as_test(self):
        pairs = [(size, label) for size in sorted(self.calls) for label in self.calls[size]]

        @pytest.mark.parametrize("ranks, check", pairs, ids=[f"{c}-{n}" for n, c in pairs])
        def test(ranks, check, request):
            selected = [i.callspec.params for i in request.session.items if i.function is test]
            labels = tuple(params["check"] for params in selected if params["ranks"] == ranks)
            outcome = _outcomes(self.module, ranks, labels)
            if isinstance(outcome, Exception):
                raise outcome
            failures = [
                f"rank {n}: {found[check]}" for n, found in enumerate(outcome) if found[check]
            ]
            assert not failures, "\n".join(failures)

        return test


@functools.cache
def _outcomes(module, ranks, labels):
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            return run_on_ranks(sys.modules[module].run_checks, ranks, labels, timeout=500)
    except Exception as error:
        return error


def run(checks, labels):
    import torch
    import torch.distributed as dist

    outcomes = {}
    for label in labels:
        torch.manual_seed(0)
        try:
            checks.calls[dist.get_world_size()][label]()
            outcomes[label] = None
        except (Exception, pytest.fail.Exception):
            outcomes[label] = traceback.format_exc()
            print(label, outcomes[label], file=sys.stderr)  # in case the other ranks now hang
    return outcomes
