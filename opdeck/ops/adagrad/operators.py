"""Adagrad's operators."""

from opdeck.op_builder import OpBuilder
from opdeck.ops._common.optimizers.operators import Operators

from .reference import RULE

OPERATORS = Operators(RULE)


class AdagradBuilder(OpBuilder):
    """The builder of the `adagrad` op, whose function is `adagrad_`."""

    NAME = "adagrad"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)
