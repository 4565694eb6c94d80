"""LAMB's operators."""

from opdeck.op_builder import OpBuilder
from opdeck.ops._common.optimizers.operators import Operators

from .reference import RULE

OPERATORS = Operators(RULE)


class LambBuilder(OpBuilder):
    """The builder of the `lamb` op, whose function is `lamb_`."""

    NAME = "lamb"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)
