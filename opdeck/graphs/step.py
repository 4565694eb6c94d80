"""One recorded call of an operator, of which a graph is made."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import without_autocast


class Step(NamedTuple):
    operator: Any
    args: Any
    kwargs: Any
    outputs: list[Any]  # where each result goes, or None if the operator wrote it in place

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
