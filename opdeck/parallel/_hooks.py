"""The collectives around sliced layers. They are hooks, so the layers themselves stay plain."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._regions import Range
from ._team import Team

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Hook:
    """A subclass has `before(x)`, `after(module, y)` or both."""

    def __init__(self, team: Team) -> None:
        self.team = team

    def attach(self, module: nn.Module) -> None:
        # Ours stand innermost, so that the user's hooks see whole inputs and outputs.
        if hasattr(self, "before"):
            module.register_forward_pre_hook(self, with_kwargs=True)
        if hasattr(self, "after"):
            module.register_forward_hook(self._post_hook, prepend=True)

    def __call__(self: Any, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Arguments:
        if args:
            return (self.before(args[0]), *args[1:]), kwargs
        return args, {name: self.before(x) for name, x in kwargs.items()}

    def _post_hook(self: Any, module: nn.Module, args: object, y: Tensor) -> Tensor:
        return self.after(module, y)


class Column(Hook):
    backward_only = True  # so code that runs without gradients may skip it

    def before(self, x: Tensor) -> Tensor:
        return self.team.enter(x)


class Row(Hook):
    def after(self, module: Any, y: Tensor) -> Tensor:
        # Every rank keeps the bias, and finds its whole gradient, but the sum must hold it once.
        if self.team.rank and (bias := module.bias) is not None:
            y = y - bias.detach().to(y.dtype)
        if module.training:  # dropout on uneven shares leaves the generators at different places
            self.team.agree_on_randomness(y.device)
        return self.team.sum(y)


class _Shared(Hook):
    def __init__(self, team: Team, shares: Sequence[Range]) -> None:
        super().__init__(team)
        self.shares = shares
        self.start, self.stop = shares[team.rank]


class GatheredColumn(_Shared):
    def before(self, x: Tensor) -> Tensor:
        return self.team.enter(x)

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        return self.team.gather(y, self.shares)


class SplitRow(_Shared, Row):
    def before(self, x: Tensor) -> Tensor:
        return self.team.enter(x)[..., self.start : self.stop].contiguous()


class Lookup(_Shared):
    """An embedding that holds some of the vocabulary, and gives zeros for the rest."""

    def before(self, ids: Tensor) -> Tensor:
        nearest = ids.clamp(self.start, self.stop - 1)
        self._foreign = nearest != ids
        # An id beyond the vocabulary stays beyond every share, so that all ranks refuse it.
        beyond = ids - ids.clamp(0, self.shares[-1][1] - 1)
        return nearest - self.start + beyond

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        return self.team.sum(y.masked_fill(self._foreign.unsqueeze(-1), 0))


class SummedGradients:
    """For a layer whose parameters several ranks hold, each finding a part of the gradient.

    `ranges` are this rank's rows among `size`, if it does not hold them all.
    """

    backward_only = True

    def __init__(self, team: Team, dim: int = 0, size: int = 0, ranges: Sequence[Range] = ()):
        self.team, self.dim, self.size = team, dim, size
        self.rows = [row for start, stop in ranges for row in range(start, stop)]

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self)

    def __call__(self, module: nn.Module, args: object) -> None:
        # On each call, since parameters may be replaced or unfrozen after the split.
        for parameter in module.parameters() if torch.is_grad_enabled() else ():
            hooks = parameter._backward_hooks or {}
            if parameter.requires_grad and self._sum not in hooks.values():
                parameter.register_hook(self._sum)

    def _sum(self, grad: Tensor) -> Tensor:
        if not self.rows:
            return self.team.sum(grad)
        dim = min(self.dim, grad.dim() - 1)
        rows = torch.tensor(self.rows, device=grad.device)
        whole = grad.new_zeros(*grad.shape[:dim], self.size, *grad.shape[dim + 1 :])
        return self.team.sum(whole.index_copy_(dim, rows, grad)).index_select(dim, rows)


class Entrance:
    """At the model's own forward: keeps sampling and dropout in step."""

    def __init__(self, team: Team) -> None:
        self.team = team

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._enter, with_kwargs=True)

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        default = getattr(getattr(model, "config", None), "output_attentions", False)
        if kwargs.get("output_attentions", default):
            raise RuntimeError("output_attentions is not available: each rank has only some heads")
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        self.team.agree_on_randomness(tensors[0].device if tensors else torch.device("cpu"))
