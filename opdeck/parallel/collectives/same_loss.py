"""Makes sure that the ranks compute the same loss, which their collectives take for granted."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from opdeck._utils.torch_internals import is_transformed

from .group import TensorParallelGroup, team_named
from .randomness import generator_of

_SUMS = 8
_STEP = 2.399963  # the golden angle, whose multiples never fall into a pattern

_LIBRARY = torch.library.Library("opdeck_ranks", "FRAGMENT")
_LIBRARY.define("same_gradient(Tensor summary, int output, float tolerance, str team) -> Tensor")


def watch_gradients(output: Any, team: TensorParallelGroup) -> Any:
    """The ranks will compare the gradient of each whole tensor that a model has returned."""
    if isinstance(output, Tensor):
        return _watched(output, 0, team)
    if isinstance(output, dict):
        # transformers keeps values by head in tuples and caches. Another model may not.
        keys = list(output) if hasattr(output, "to_tuple") else list(output)[:1]
        for number, key in enumerate(keys):
            output[key] = _watched(output[key], number, team)
    elif isinstance(output, list | tuple) and output:
        first = _watched(output[0], 0, team)
        if first is not output[0] and type(output) in (list, tuple):
            return type(output)([first, *output[1:]])
    return output


def _watched(value: Any, number: int, team: TensorParallelGroup) -> Any:
    if not (type(value) is Tensor and value.requires_grad and value.is_floating_point()):
        return value
    if torch.compiler.is_compiling():
        return _Watched.apply(value, number, team.name)
    if value.grad_fn is not None:
        value.register_hook(unserializable_hook(partial(_on_gradient, number, team)))
    return value


def _on_gradient(number: int, team: TensorParallelGroup, grad: Tensor | None) -> None:
    is_readable = type(grad) is Tensor and generator_of(grad.device) is not None  # not captured
    if grad is not None and is_readable and not is_transformed():
        _require_the_same(_summary(grad), number, _tolerance(grad), team.name)


def _summary(grad: Tensor) -> Tensor:
    """A norm, and a few sums that notice a moved label. It reads the gradient once."""
    grad = torch.atleast_2d(grad.detach()).flatten(0, -2)
    count, width = grad.shape
    places = partial(torch.arange, dtype=torch.float32, device=grad.device)
    by_row = (grad @ (places(width) * _STEP).cos().to(grad.dtype)).float()
    sums = (torch.outer(places(1, _SUMS + 1) * _STEP, places(count)).cos() * by_row).sum(1)
    return torch.cat([torch.linalg.vector_norm(by_row)[None], sums])


def _tolerance(grad: Tensor) -> float:
    return max(1e-4, 2 * torch.finfo(grad.dtype).eps)


def _require_the_same(summary: Tensor, output: int, tolerance: float, team: str) -> Tensor:
    own = torch.tensor([output, *summary.tolist()], dtype=torch.float64, device="cpu")
    found = team_named(team).exchange_tensor(own)
    summaries = found[:, 1:].nan_to_num(1e300, 1e300, 1e300)  # an overflow is one like any other
    is_far = (summaries - summaries[0]).abs().amax(1) > tolerance * summaries[:, 0].min()
    if (differs := is_far | (found[:, 0] != found[0, 0])).any():
        raise ValueError(
            f"rank {int(differs.nonzero()[0])} of this tensor-parallel model computed another loss "
            "than rank 0. Give different labels or weights only to different replicas of the model"
        )
    return summary.new_ones(())


class _Watched(torch.autograd.Function):
    """A compiled graph takes no hook."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, number: int, team: str) -> Tensor:
        ctx.number, ctx.team = number, team
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        about = ctx.number, _tolerance(grad), ctx.team
        return grad * torch.ops.opdeck_ranks.same_gradient(_summary(grad), *about), None, None


_LIBRARY.impl("same_gradient", _require_the_same, "CompositeExplicitAutograd")
torch.library.register_fake(
    "opdeck_ranks::same_gradient", lambda summary, *_: summary.new_empty(()), lib=_LIBRARY
)
