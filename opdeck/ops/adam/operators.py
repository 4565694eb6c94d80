"""Adam's operators."""

from opdeck.op_builder import OpBuilder
from opdeck.ops._common.optimizers.operators import Operators

from . import foreach
from .reference import RULE

OPERATORS = Operators(RULE, foreach.take_step)


class AdamBuilder(OpBuilder):
    """The builder of the `adam` op, whose function is `adam_`."""

    NAME = "adam"
    sources = ("cpu/kernel.cpp",)
    operators = tuple(OPERATORS)
