"""Adam in fp32 on a device with no kernel, through torch's `_foreach` operators."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory
from opdeck.ops._common.optimizers import reference
from opdeck.ops._common.optimizers.rule import Call, Rule, Tensors, one_minus_power

aten = torch.ops.aten

# A step copies each tensor once or twice, so a whole model in one batch might not fit.
_BATCH_VALUES = 1 << 25


def take_step(rule: Rule, call: Call) -> None:
    if _is_usual(call):
        for batch in _batches(call.params):
            _step_in_place(call, batch)
    else:
        reference.take_step(rule, call)


def _is_usual(call: Call) -> bool:
    """Whether all is fp32, on an eager device. A lazy device fuses the reference by itself."""
    if not call.params or call.params[0].is_cpu or not has_strided_memory(call.params[0].device):
        return False
    scalars = (call.lr_scale, call.grad_scale, call.found_inf)
    if call.compensations or call.offsets or any(scalar is not None for scalar in scalars):
        return False
    return all(tensor.dtype is torch.float32 for tensors in call.lists for tensor in tensors)


def _batches(params: Tensors) -> Iterator[slice]:
    """A larger tensor makes a batch by itself."""
    start = values = 0
    for index, param in enumerate(params):
        if values and values + param.numel() > _BATCH_VALUES:
            yield slice(start, index)
            start, values = index, 0
        values += param.numel()
    yield slice(start, None)


def _step_in_place(call: Call, batch: slice) -> None:
    s, params, grads = call.settings, call.params[batch], call.grads[batch]
    firsts, seconds, highest = (tensors[batch] for tensors in call.moments)
    if s.maximize:
        grads = aten._foreach_neg(grads)
    if s.weight_decay and s.decoupled:
        aten._foreach_mul_(params, 1 - s.lr * s.weight_decay)
    elif s.weight_decay:
        grads = aten._foreach_add(grads, params, alpha=s.weight_decay)
    aten._foreach_add_(call.steps[batch], 1)
    aten._foreach_lerp_(firsts, grads, 1 - s.beta1)
    aten._foreach_mul_(seconds, s.beta2)
    aten._foreach_addcmul_(seconds, grads, grads, 1 - s.beta2)
    if highest:
        aten._foreach_maximum_(highest, seconds)
    divisors: list[Tensor] = aten._foreach_sqrt(highest or seconds)
    if s.bias_correction:
        # The counts stay on the device, so both corrections go into the divisor.
        steps = torch.stack([step.reshape(()) for step in call.steps[batch]])
        first = one_minus_power(s.beta1, steps).expand_as(steps)
        factors, terms = first / one_minus_power(s.beta2, steps).sqrt(), first * s.eps
        for divisor, factor, term in zip(divisors, factors, terms, strict=True):
            torch.addcmul(term, divisor, factor, out=divisor)
    else:
        aten._foreach_add_(divisors, s.eps)
    aten._foreach_addcdiv_(params, firsts, divisors, -s.lr)
