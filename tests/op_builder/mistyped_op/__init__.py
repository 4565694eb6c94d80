"""An outside op whose C++ kernel takes a tensor where the schema has a number."""

import torch

from opdeck.op_builder import OpBuilder, Operator, Sample


def _samples(generator, quick):
    yield Sample("add", (torch.rand(5, generator=generator), 2.0, [], None), "five values")


add = Operator(
    "add(Tensor x, float y, Tensor[] others, Tensor? bias) -> Tensor",
    outputs=lambda x, *_: x,
    reference=lambda x, y, *_: x + y,
    samples=_samples,
)


class MistypedBuilder(OpBuilder):
    NAME, namespace = "mistyped", "mistyped_op"
    operators = (add,)
    sources = ("kernel.cpp",)
