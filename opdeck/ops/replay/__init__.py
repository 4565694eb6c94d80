"""Replays a recorded graph on the CPU in one native call."""

from collections.abc import Callable

from opdeck._steps import Step
from opdeck.op_builder import OpBuilder

from ._operators import elementwise_, place_

__all__ = ["ReplayBuilder"]


class ReplayBuilder(OpBuilder):
    NAME = "replay"
    sources = ("kernel.cpp",)
    operators = (elementwise_, place_)

    def _plan(self, steps: list[Step]) -> Callable[[], None]:
        """A function that replays the steps. It empties the list, to see which tensors die."""
        from ._program import plan

        return plan(steps, self.kernel()._library)
