"""One recorded call of an operator. A graph is a list of them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, without_autocast

# These hand a tensor's values to Python without going through the dispatcher.
UNDISPATCHED_READS = frozenset({torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__})
# The operators of these namespaces read and write only the tensors that their schemas declare.
KNOWN_NAMESPACES = ("aten", "opdeck")


class Step(NamedTuple):
    operator: OpOverload
    args: Args
    kwargs: Kwargs
    outputs: list[torch.Tensor | None]  # where each result goes, unless it was written in place

    def run(self) -> None:
        results = tensors_in(self.operator(*self.args, **self.kwargs))
        for output, result in zip(self.outputs, results, strict=True):
            if output is None:
                continue
            if output.shape != result.shape:
                raise RuntimeError(
                    f"{self.operator} cannot be replayed: its result's shape depends on the data"
                )
            output.copy_(result)


def run_steps(steps: Iterable[Step]) -> None:
    # The casts of autocast were recorded as steps of their own.
    with torch.inference_mode(), without_autocast():
        for step in steps:
            step.run()
