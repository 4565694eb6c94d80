"""Skips the experts that a token did not choose, in a dense MoE block such as Llama 4's.

Its own code sends every token to every expert, scaled by a score that is zero for all but a few.
That code still runs with gradients on, or if the router or the experts have a hook or an adapter.
"""

import inspect
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.tensors import are_close, seeded_randn, tensors_in
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.batch_invariant.forward import has_other_forward
from opdeck.integrations.transformers.obstacles import has_active_hooks

from .quantized import QuantizedExperts, expert_outputs, with_small_stacks

_NAMES = {"router", "experts", "shared_expert", "repeat"}  # only a `forward` with these is tried
_TOKENS = 5


def on_chosen_experts(kind: type[nn.Module]) -> dict[str, Callable[..., object]]:
    """A sparse `forward` for the class, if its own may be that of a dense MoE block."""
    code = getattr(kind.forward, "__code__", None)
    if code is None or not _NAMES.issubset(code.co_names):
        return {}
    checks: dict[type[nn.Module], GuardedCheck] = {}  # by the router's class

    def forward(self: nn.Module, hidden_states: Tensor) -> object:
        if is_plain_inference() and _may_leave_experts_out(self):
            check = checks.get(router := type(self.get_submodule("router")))
            if check is None or not check.guard.holds():
                check = checks[router] = GuardedCheck(partial(_agrees, kind, self))
            if check.passed:
                return _on_chosen(self, hidden_states)
        return kind.forward(self, hidden_states)

    is_same = list(inspect.signature(kind.forward).parameters) == ["self", "hidden_states"]
    return {"forward": forward} if is_same else {}


def _may_leave_experts_out(moe: nn.Module) -> bool:
    """A hook on the experts would miss their call, and one on the router may choose more."""
    experts, router = (moe._modules.get(name) for name in ("experts", "router"))
    if type(experts) is not QuantizedExperts or not isinstance(router, nn.Linear):
        return False
    return not any(
        has_other_forward(part) or part._forward_pre_hooks or has_active_hooks(part)
        for part in (experts, router)
    )


def _on_chosen(moe: nn.Module, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    router, shared = moe.get_submodule("router"), moe.get_submodule("shared_expert")
    rows = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = router(rows)
    shares, choices = scores.topk(router.top_k)
    inputs = rows.unsqueeze(1) * shares.unsqueeze(2)
    routed = expert_outputs(moe.get_submodule("experts"), inputs, choices)
    return shared(rows) + routed.sum(1), logits


def _agrees(kind: type[nn.Module], moe: nn.Module, recording: Recording) -> bool:
    random, probe = seeded_randn(), shallow_copy(moe)
    router = probe.get_submodule("router")
    count, width = router.get_parameter("weight").shape
    vars(router).pop("forward", None)  # which would run the original
    router._parameters = {"weight": nn.Parameter(random(count, width) / width**0.5), "bias": None}
    probe.experts = with_small_stacks(probe.get_submodule("experts"), random, count, width)
    probe.shared_expert = nn.Tanh()
    x = random(2, _TOKENS, width)
    with recording():
        expected = _own_code(kind, probe, x)
    return are_close(_on_chosen(probe, x), tensors_in(expected))


def _own_code(kind: type[nn.Module], moe: nn.Module, x: Tensor) -> object:
    return kind.forward(moe, x)  # looked up in the recording, so that it is guarded
