"""Replays a recorded graph on the CPU in one native call."""

from collections.abc import Callable

from opdeck.graphs.step import Step
from opdeck.op_builder import OpBuilder

from .operators import elementwise_, place_

__all__ = ["ReplayBuilder"]


class ReplayBuilder(OpBuilder):
    NAME = "replay"
    sources = ("cpu/kernel.cpp",)
    operators = (elementwise_, place_)

    def _plan(self, steps: list[Step]) -> Callable[[], None]:
        """A function that replays the steps. It empties the list, to see which tensors die."""
        from opdeck.graphs.replay.program import plan

        return plan(steps, self.kernel()._library)
