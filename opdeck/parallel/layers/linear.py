"""The collectives around sliced layers. They are hooks, so the layers themselves stay plain."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.shards import released
from opdeck.parallel.shards.local import as_dtensor, unwrapped
from opdeck.parallel.shards.spec import Range, ShardSpec, Shares, length, take_shard

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

LAYER = "_opdeck_layer"  # on a sliced layer: its `Layer` hook


class Hook:
    """A subclass has `before(module, x)`, `after(module, y)` or both."""

    is_replayable = True  # a graph may stand for it

    def __init__(self, team: TensorParallelGroup) -> None:
        self.team = team

    def attach(self, module: nn.Module) -> None:
        # Ours stand innermost, so that the user's hooks see whole inputs and outputs.
        if hasattr(self, "before"):
            module.register_forward_pre_hook(self, with_kwargs=True)
        if hasattr(self, "after"):
            module.register_forward_hook(self._post_hook, prepend=True)

    def __call__(self: Any, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Arguments:
        if args:
            return (self.before(module, args[0]), *args[1:]), kwargs
        return changed_input((args, kwargs), lambda x: self.before(module, x))

    def _post_hook(self: Any, module: nn.Module, args: object, y: Any) -> Any:
        return self.after(module, y)


class Layer(Hook):
    """For a layer whose weight is sliced."""

    stands_alone = False  # it takes and gives whole values, so other code may use its whole weight

    def attach(self, module: nn.Module) -> None:
        vars(module)[LAYER] = self
        super().attach(module)

    def twin(self) -> "Layer":
        """For another layer that is sliced alike."""
        return copy.copy(self)

    def follow(self, module: Any, cut: ShardSpec) -> None:
        """The weight is now held as `cut` says."""
        raise NotImplementedError


class Column(Layer):
    backward_only = True  # so code that runs without gradients may skip it

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        if module.training:
            self.team.streams.own(x.device)
        return self.team.enter_once(x)

    def follow(self, module: nn.Module, cut: ShardSpec) -> None:
        if cut.held != cut.wanted:
            _OutputsAsWanted(self.team, cut.held, cut.wanted).attach(module)


class Row(Layer):
    def after(self, module: Any, y: Tensor) -> Tensor:
        team = self.team
        # Every rank keeps the bias, and finds its whole gradient, but the sum must hold it once.
        if team.rank and (bias := module._parameters["bias"]) is not None:
            y = y - unwrapped(bias).detach().to(y.dtype)
        if not torch.compiler.is_compiling():
            team.entered.clear()
        if team.scatters:
            team.streams.own(y.device)
            return team.own_positions(y, is_partial=True)
        team.streams.common()
        return team.sum(y)

    def follow(self, module: nn.Module, cut: ShardSpec) -> None:
        if cut.held != cut.wanted:
            _InputsAsHeld(self.team, cut.wanted, cut.held).attach(module)


class _Regrouping(Hook):
    """DTensor holds a weight in chunks, which need not be whole heads. So values change ranks."""

    def __init__(self, team: TensorParallelGroup, source: Shares, target: Shares) -> None:
        super().__init__(team)
        self.widths, self.ranges = list(map(length, source)), target[team.rank]

    def _regrouped(self, module: nn.Module, x: Tensor) -> Tensor:
        whole = self.team.enter(self.team.gather(x, self.widths))
        if len(self.ranges) > 1:
            return take_shard(whole, -1, self.ranges)
        return whole[..., slice(*self.ranges[0])].clone(memory_format=torch.contiguous_format)


class _OutputsAsWanted(_Regrouping):
    after = _Regrouping._regrouped


class _InputsAsHeld(_Regrouping):
    before = _Regrouping._regrouped


class _Standalone(Layer):
    """It takes and gives whole values, so any shares serve."""

    stands_alone = True

    def __init__(self, team: TensorParallelGroup, shares: list[Range]) -> None:
        super().__init__(team)
        self._share(shares)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Arguments:
        self.team.is_in_layer = True  # a replaced `forward` must not find the whole weight
        return super().__call__(module, args, kwargs)

    def _post_hook(self, module: nn.Module, args: object, y: Any) -> Any:
        self.team.is_in_layer = False
        return super()._post_hook(module, args, y)

    def follow(self, module: Any, cut: ShardSpec) -> None:
        self._share([ranges[0] for ranges in cut.held])

    def _share(self, shares: list[Range]) -> None:
        self.shares = shares
        self.start, self.stop = shares[self.team.rank]


class GatheredColumn(_Standalone):
    is_head = False

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        return self.team.enter_once(x)

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        if self.is_head and self.team.keeps_logits_split:
            return as_dtensor(y, self.team.mesh, y.dim() - 1, self.shares[-1][1])
        return self.team.gather(y, [stop - start for start, stop in self.shares])


class SplitRow(_Standalone, Row):
    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        return self.team.enter(x)[..., self.start : self.stop].contiguous()


class Lookup(_Standalone):
    """An embedding that holds some of the vocabulary, and gives zeros for the rest."""

    padding: int | None = None  # in the whole vocabulary

    def follow(self, module: Any, cut: ShardSpec) -> None:
        super().follow(module, cut)
        is_here = self.padding is not None and self.start <= self.padding < self.stop
        module.padding_idx = self.padding - self.start if is_here else None

    def before(self, module: nn.Module, ids: Tensor) -> Tensor:
        nearest = ids.clamp(self.start, self.stop - 1)
        self._foreign = nearest != ids
        # An id beyond the vocabulary stays beyond every share, so that all ranks refuse it.
        beyond = ids - ids.clamp(0, self.shares[-1][1] - 1)
        return nearest - self.start + beyond

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        return self.team.sum(y.masked_fill(self._foreign.unsqueeze(-1), 0))


class Experts(_Standalone):
    """Some of a mixture's experts. They run on the pairs of token and choice that are theirs."""

    is_replayable = stands_alone = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Arguments:
        names = ("hidden_states", "top_k_index", "top_k_weights")
        x, choices, weights = map((dict(zip(names, args, strict=False)) | kwargs).get, names)
        return self.before(module, x, choices, weights), {}

    def before(self, module: nn.Module, x: Any, choices: Any, weights: Any) -> tuple[Any, ...]:
        x, weights = self.team.enter_once(x), self.team.enter(weights).flatten()
        local = choices.flatten() - self.start
        is_own = (local >= 0) & (local < self.stop - self.start)
        # The first pair is always run, if with no weight, so that backward reaches every rank.
        pairs = torch.cat([torch.ones_like(is_own[:1]), is_own[1:]]).nonzero()[:, 0]
        self._tokens, self._count = pairs // choices.shape[-1], len(x)
        if module.training:
            self.team.streams.own(x.device)
        return x[self._tokens], (local * is_own)[pairs, None], (weights * is_own)[pairs, None]

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        self.team.streams.common()
        each = y.new_zeros(
            self._count, y.shape[-1], dtype=torch.promote_types(y.dtype, torch.float)
        )
        return self.team.sum(each.index_add(0, self._tokens, y.to(each.dtype))).to(y.dtype)


class OnStream(Hook):
    """For a dropout that runs between the hooks which would choose its random numbers."""

    backward_only = True

    def __init__(self, team: TensorParallelGroup, *, is_own: bool) -> None:
        super().__init__(team)
        self.is_own = is_own

    def before(self, module: nn.Module, x: Tensor) -> Tensor:
        if module.training and self.is_own:
            self.team.streams.own(x.device)
        elif module.training:
            self.team.streams.common()
        return x


def changed_input(call: Any, change: Any) -> Arguments:
    args, kwargs = call
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: change(kwargs[name])}


def layer_hook(module: nn.Module) -> Any:
    return vars(module).get(LAYER)


# Their names in the pickles of release bcdf629.
Entrance, SummedGradients = released.Entrance, released.SummedGradients
