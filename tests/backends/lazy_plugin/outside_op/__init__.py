"""An outside op whose references write through views, which a lazy device loses if nobody helps."""

import torch

from opdeck.op_builder import OpBuilder, Operator, Sample
from opdeck.op_builder.checks import Output


def _bump_(x):
    x[1:].add_(1)


def _bumped(x):
    _bump_(y := x.clone())
    return y


def _samples(name):
    return lambda generator, quick: [Sample(name, (torch.randn(3, generator=generator),))]


bump_ = Operator(
    "bump_(Tensor(a!) x) -> ()", outputs=lambda x: None, reference=_bump_, samples=_samples("bump_")
)
bumped = Operator(
    "bumped(Tensor x) -> Tensor",
    outputs=lambda x: Output(x.shape, x.dtype),
    reference=_bumped,
    samples=_samples("bumped"),
)


class BumpBuilder(OpBuilder):
    NAME = "bump"
    namespace = "outside"
    operators = (bump_, bumped)
