"""torch's Adam and AdamW on the fused kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from opdeck._torch_internals import disable_dynamo
from opdeck.ops.adam import Update

from . import _pack, _state, _views
from ._hooks import hooked_on_demand
from ._pack import Pack
from ._state import COMPENSATED, Group, State
from ._views import Lists

_TRAITS: Any = (attrgetter("device"), attrgetter("dtype"), type)


class _Batch(NamedTuple):
    update: Update
    originals: Lists  # the update's own tensors, or those that they are views of


class FusedAdam(torch.optim.Adam):
    """`torch.optim.Adam`, with one kernel call for each group, device and dtype.

    `compensated=True`, here or in a group, keeps what rounding takes from each bf16 or fp16
    parameter and adds it back in the next step. Those parameters' moments are then fp32.
    `foreach` and `capturable` are kept for state dicts and change nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        compensated: bool = False,
    ) -> None:
        _refuse_differentiable(differentiable)
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self._packs: dict[int, Pack] = {}  # by the group's position
        if compensated:  # otherwise the groups have exactly torch's keys
            for options in (self.defaults, *self.param_groups):
                options.setdefault(COMPENSATED, True)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves the unscaling to the step. Lightning then refuses to clip, so
        as in torch it takes `fused=True`; or an fp16 parameter, which GradScaler cannot unscale."""
        return any(
            group.get("fused") or any(param.dtype is torch.float16 for param in group["params"])
            for group in self.param_groups
        )

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructor sets it for `fused=True`."""

    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, or raise and change nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_all()
        return loss

    @disable_dynamo  # there is nothing left to fuse
    def _update_all(self) -> None:
        additions: dict[Tensor, State] = {}
        batches = [
            batch for n in range(len(self.param_groups)) for batch in self._plan(n, additions)
        ]
        # An update checks itself before it writes, so the first needs no check ahead of time.
        batches.sort(key=lambda batch: -len(batch.originals[0]))
        for batch in batches[1:]:
            batch.update.check()
        for update, originals in batches:
            update.run()
            if update.lists is not originals:
                _views.finish_step(originals, update.scalars[1])
        if additions:
            self._adopt(additions)

    def _plan(self, index: int, additions: dict[Tensor, State]) -> Iterator[_Batch]:
        """The calls that a group needs. State that it lacks is made in `additions`."""
        group = self.param_groups[index]
        _refuse_differentiable(group["differentiable"])
        params = group["params"]
        grads = [grad for param in params if (grad := param.grad) is not None]
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        if (pack := self._packs.get(index)) and pack.is_for(params):
            if pack.holds(self.state, group):
                yield self._batch(group, [params, grads, *pack.columns], pack)
                return
            del self._packs[index]
        kinds = _by_kind(params)
        for some in kinds:
            columns = _state.columns(self.state, some, group, additions)
            its_grads: list[Any] = grads if len(kinds) == 1 else [param.grad for param in some]
            yield self._batch(group, [some, its_grads, *columns])

    def _batch(self, group: Group, originals: Lists, pack: Pack | None = None) -> _Batch:
        update = Update(
            _views.plain_tensors(originals),
            lr=group["lr"],
            betas=group["betas"],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            unscale_grads=True,
            packed=pack.tensors if pack else None,
        )
        return _Batch(update, originals)

    def _adopt(self, additions: dict[Tensor, State]) -> None:
        groups = enumerate(self.param_groups)
        new = [n for n, group in groups if not any(map(self.state.get, group["params"]))]
        for param, state in additions.items():
            self.state[param].update(state)
        self._pack(new)

    def _pack(self, indices: Iterable[int]) -> None:
        for index in indices:
            if pack := _pack.pack(self.state, self.param_groups[index]):
                self._packs[index] = pack

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._packs = {}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a state dict of this class, or of `torch.optim.Adam` or `AdamW`."""
        old_groups = self.param_groups
        loaded: list[StateDict] = []  # as the user's own hooks leave it

        def finish(_: torch.optim.Optimizer) -> None:
            for old, new in zip(old_groups, self.param_groups, strict=True):
                if COMPENSATED in old:
                    new.setdefault(COMPENSATED, old[COMPENSATED])
            _state.finish_loading(self.state, self.param_groups, loaded[0])
            self._pack(range(len(self.param_groups)))

        with (
            self.register_load_state_dict_pre_hook(lambda _, final: loaded.append(final)),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            super().load_state_dict(state_dict)


class FusedAdamW(FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `FusedAdam`'s kernel and its `compensated` option."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        compensated: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            compensated=compensated,
        )


def _by_kind(params: list[Tensor]) -> list[list[Tensor]]:
    """The parameters of each device, dtype and type."""
    if all(len(set(map(trait, params))) == 1 for trait in _TRAITS):  # a third of the loop's time
        return [list(params)]
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for param in params:
        alike[param.device, param.dtype, type(param)].append(param)
    return list(alike.values())


def _refuse_differentiable(differentiable: bool) -> None:
    if differentiable:
        raise RuntimeError(
            "opdeck: a fused step cannot be differentiated: use torch.optim for differentiable=True"
        )
