"""An outside op whose kernels copy `x`, or fail on request in each way that C++ can."""

import torch

from opdeck.op_builder import OpBuilder, Operator, Sample
from opdeck.op_builder.checks import check_dtype


def _outputs(x, *_):
    check_dtype(x, torch.float32, "x")
    return x


def _copying(schema, *further, **options):
    def samples(generator, quick):
        x = torch.rand(5, generator=generator)
        yield Sample(schema.partition("(")[0], (x, *further), "five values")

    return Operator(
        schema, outputs=_outputs, reference=lambda x, *_: x.clone(), samples=samples, **options
    )


fail = _copying(
    "fail(Tensor x, Tensor? optional, Tensor[] several, int way) -> Tensor", None, [], 0
)
boxed_by_hand = _copying("boxed_by_hand(Tensor x) -> Tensor")
copy_positive = _copying("copy_positive(Tensor x, int scratch) -> Tensor", 0, replayable=True)


class FailingBuilder(OpBuilder):
    NAME, namespace = "failing", "failing_op"
    operators = (fail, boxed_by_hand, copy_positive)
    sources = ("kernel.cpp",)
