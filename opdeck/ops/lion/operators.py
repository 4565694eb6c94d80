"""Lion's operators."""

from opdeck.op_builder import OpBuilder
from opdeck.ops._common.optimizers.operators import Operators

from .reference import RULE

OPERATORS = Operators(RULE)


class LionBuilder(OpBuilder):
    """The builder of the `lion` op, whose function is `lion_`."""

    NAME = "lion"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)
