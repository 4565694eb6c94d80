"""Falls back to torch's own fused step on a device that has no kernel of opdeck's.

The reference would make some twenty calls for each tensor there. torch's step is used only after a
trial in which it agrees with the reference.
"""

from collections.abc import Hashable

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.errors import tolerating
from opdeck._utils.schemas import operator_named
from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder.contract.target import target_for

from .reference import take_step as take_reference_step
from .rule import Call, Rule, TorchStep

_verdicts: dict[Hashable, bool] = {}


def has_one_layout(call: Call) -> bool:
    """Whether all tensors are contiguous and of one dtype, as torch's fused kernels require."""
    if call.compensations or call.offsets or not call.params:
        return False
    dtype = call.params[0].dtype
    tensors = (tensor for tensors in call.lists[:-3] for tensor in tensors)
    return dtype in FLOAT_TYPES and all(t.dtype is dtype and t.is_contiguous() for t in tensors)


def take_step(rule: Rule, call: Call) -> bool:
    """Returns False, with nothing changed, if torch has no correct step for this call."""
    if rule.in_torch is None or (fused := rule.in_torch(call)) is None:
        return False
    like = call.params[0]
    # Weight decay or a large eps can hide an error, so each combination gets a trial of its own.
    in_use = tuple(map(bool, fused.options.values()))
    key = (fused.operator, like.device, like.dtype, call.settings.eps, in_use)
    if key not in _verdicts:
        exists = internals.has_kernel(fused.operator, internals.dispatch_key(like.device.type))
        if not exists or target_for(like.device.type).is_capturing():
            return False
        _verdicts[key] = _agrees(rule, fused, call)
    if _verdicts[key]:
        _run(fused, call)
    return _verdicts[key]


def _run(fused: TorchStep, call: Call) -> None:
    operator_named("aten::_foreach_add_.Scalar")(call.steps, 1)
    lists = (call.params, call.grads, *call.moments, call.steps)
    operator_named(fused.operator)(*lists, lr=call.settings.lr, **fused.options)


def _agrees(rule: Rule, fused: TorchStep, call: Call) -> bool:
    """Some kernels compute in the tensors' dtype, in which a small gradient's square is lost."""
    like = call.params[0]

    def trial_on(device: torch.device) -> Call:
        values = torch.linspace(-1, 1, 64, dtype=torch.float32, device="cpu")
        param, grad = (t.to(device, like.dtype) for t in (values + 2, values.flip(0) / 4096))
        moments = [[torch.zeros_like(param)] if used else [] for used in call.moments]
        steps = [param.new_zeros((), dtype=torch.float32)]
        settings = call.settings._replace(lr=0.5)
        return call._replace(
            params=[param], grads=[grad], moments=moments, steps=steps, settings=settings
        )

    take_reference_step(rule, expected := trial_on(torch.device("cpu")))
    with tolerating(RuntimeError):
        _run(fused, actual := trial_on(like.device))
        tolerance = max(torch.finfo(like.dtype).eps, 1e-4)
        return actual.params[0].cpu().allclose(expected.params[0], rtol=tolerance)
    return False
