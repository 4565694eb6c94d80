"""The base of the fused optimizers. A step is planned and checked in full before it writes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from operator import attrgetter
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from opdeck._utils.pickles import Versioned
from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import disable_dynamo
from opdeck.op_builder.contract.target import target_for
from opdeck.ops._common.optimizers.operators import Operators
from opdeck.ops._common.optimizers.update import Update

from . import eight_bit, views
from .hooks import hooked_on_demand
from .pack import Pack, make_pack
from .state import COMPENSATED, STATE_BITS, Group, State, StateLayout, check_state_bits
from .views import Lists

_TRAITS: tuple[Callable[[Tensor], Hashable], ...] = (
    attrgetter("device"),
    attrgetter("dtype"),
    type,
)
_layout_of = cache(StateLayout)


class Batch(NamedTuple):
    """One kernel call, and what must follow it."""

    update: Update
    finish: Callable[[], None] | None = None


class FusedOptimizer(Versioned, torch.optim.Optimizer):
    """A subclass sets `_operators`, and maps a group's options to the rule's in `_settings`."""

    _operators: ClassVar[Operators]

    def _settings(self, group: Group) -> Group:
        raise NotImplementedError

    def _derive(self) -> None:
        self._packs: dict[int, Pack] = {}  # by the group's position

    def _set_options(self, compensated: bool, state_bits: int) -> None:
        """The last step of a subclass's constructor."""
        self._derive()
        check_state_bits(state_bits)
        # Only options that are in use are added, so that by default a group has just torch's keys.
        for options in (self.defaults, *self.param_groups):
            if compensated:
                options.setdefault(COMPENSATED, True)
            if state_bits != 32:
                options.setdefault(STATE_BITS, state_bits)

    @property
    def _layout(self) -> StateLayout:
        return _layout_of(self._operators.rule)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves the unscaling to the step.

        Lightning refuses to clip gradients for such an optimizer. So, as in torch, this needs
        `fused=True`, or else an fp16 parameter, whose gradient GradScaler cannot unscale.
        """
        return any(
            group.get("fused") or any(param.dtype is torch.float16 for param in group["params"])
            for group in self.param_groups
        )

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructor sets it for `fused=True`."""

    @hooked_on_demand
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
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
        if additions:
            _refuse_new_state_in_capture(additions)
        # An update checks its arguments before it writes. So the largest goes first, and only the
        # others need a separate check.
        batches.sort(key=lambda batch: -len(batch.update.lists[0]))
        for batch in batches[1:]:
            batch.update.check()
        for update, finish in batches:
            update.run()
            if finish:
                finish()
        if additions:
            self._add_state(additions)

    def _plan(self, index: int, additions: dict[Tensor, State]) -> Iterator[Batch]:
        """The kernel calls for one group. State that it lacks is created in `additions`."""
        return self._plan_for(index, self.param_groups[index]["params"], additions)

    def _plan_for(
        self, index: int, params: list[Tensor], additions: dict[Tensor, State]
    ) -> Iterator[Batch]:
        group = self.param_groups[index]
        refuse_differentiable(group.get("differentiable", False))
        grads = [grad for param in params if (grad := param.grad) is not None]
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        if (pack := self._packs.get(index)) and pack.is_for(params):
            if pack.holds(self.state, group):
                yield self._batch(group, [params, grads, *pack.columns], pack)
                return
            del self._packs[index]
        kinds = _by_kind(params)
        for same_kind in kinds:
            columns = self._layout.columns(self.state, same_kind, group, additions)
            if len(kinds) > 1:
                grads = [param.grad for param in same_kind if param.grad is not None]
            yield self._batch(group, [same_kind, grads, *columns])

    def _batch(self, group: Group, originals: Lists, pack: Pack | None = None) -> Batch:
        params = originals[0]
        has_shards = self._operators.rule.direction and is_dtensor(params[0])
        update = Update(
            self._operators,
            views.plain_tensors(originals),
            self._settings(group),
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            unscale_grads=True,
            packed=pack.tensors if pack else None,
            all_reduce_norms=partial(views.all_reduce_norms, params) if has_shards else None,
        )
        if update.lists is originals:
            return Batch(update)
        return Batch(update, partial(views.finish_step, originals, update.scalars[1]))

    def _make_state(self) -> None:
        additions: dict[Tensor, State] = {}
        for group in self.param_groups:
            for same_kind in _by_kind([param for param in group["params"] if param.requires_grad]):
                self._layout.columns(self.state, same_kind, group, additions)
        self._add_state(additions)

    def _add_state(self, additions: dict[Tensor, State]) -> None:
        groups = enumerate(self.param_groups)
        new = [n for n, group in groups if not any(map(self.state.get, group["params"]))]
        for param, state in additions.items():
            self.state[param].clear()  # moments may have changed their form
            self.state[param].update(state)
        self._pack(new)

    def _pack(self, indices: Iterable[int]) -> None:
        for index in indices:
            if pack := make_pack(self._layout, self.state, self.param_groups[index]):
                self._packs[index] = pack

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a state dict of this class, or of torch's optimizer of the same kind."""
        old_groups = self.param_groups
        loaded: list[StateDict] = []  # as the user's own hooks leave it

        def begin(_: torch.optim.Optimizer, final: StateDict) -> None:
            eight_bit.check_version(final)
            loaded.append(final)

        def finish(_: torch.optim.Optimizer) -> None:
            for old, new in zip(old_groups, self.param_groups, strict=True):
                for option in old.keys() & {COMPENSATED, STATE_BITS}:
                    new.setdefault(option, old[option])
            self._layout.finish_loading(self.state, self.param_groups, loaded[0])
            self._pack(range(len(self.param_groups)))

        with (
            self.register_load_state_dict_pre_hook(begin),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _by_kind(params: list[Tensor]) -> list[list[Tensor]]:
    """The parameters, grouped by device, dtype and class."""
    # Usually they are all alike, and testing for that is three times as fast as the loop.
    if all(len(set(map(trait, params))) == 1 for trait in _TRAITS):
        return [list(params)]
    alike: dict[tuple[torch.device, torch.dtype, type], list[Tensor]] = defaultdict(list)
    for param in params:
        alike[param.device, param.dtype, type(param)].append(param)
    return list(alike.values())


def _refuse_new_state_in_capture(params: Iterable[Tensor]) -> None:
    device_types = {param.device.type for param in params}
    if any(target_for(device_type).is_capturing() for device_type in device_types):
        raise RuntimeError(
            "opdeck: this step creates the optimizer's state, which each replay of the captured "
            "graph would reset to zero: take one step before the capture"
        )


def require_not_negative(**numbers: float | Tensor) -> None:
    for name, number in numbers.items():
        if not number >= 0:
            raise ValueError(f"{name} must not be negative, and is {number!r}")


def refuse_differentiable(differentiable: bool) -> None:
    if differentiable:
        raise RuntimeError(
            "opdeck: a fused step cannot be differentiated: use torch.optim for differentiable=True"
        )
