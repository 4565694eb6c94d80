"""A step in plain torch. No value is read on the host, so a device never has to be waited for.

The lists run in parallel, and one call may mix dtypes and layouts:

- `grads` have any float dtype. They are written only under `unscale_grads`.
- The moments share a dtype, which is the parameter's or fp32. An optional one's list may be empty.
  In the 8-bit operators they are uint8 codes, with int16 `offsets` of shape `[blocks, moments]`.
- `compensations` (or an empty list) hold each parameter's rounding error, in its dtype.
- `steps` hold one fp32 value each, the count of steps so far. The call adds one.

`lr_scale`, `grad_scale` and `found_inf` hold one fp32 value each. The rate is `lr * lr_scale`,
gradients are divided by `grad_scale`, and a `found_inf` other than zero leaves everything as it is.
Every argument is checked before anything is written.
"""

import torch
from torch import Tensor

from opdeck._utils.bits import force_rounding

from . import blocks
from .rule import FIRST_PASS, SECOND_PASS, Call, Rule, Tensors


def take_step(rule: Rule, call: Call) -> None:
    passes = call.settings.passes if rule.direction else FIRST_PASS
    for bit, take_pass in ((FIRST_PASS, _first_pass), (SECOND_PASS, _second_pass)):
        if passes & bit:
            for index in range(len(call.params)):
                take_pass(_Parameter(rule, call, index))


class _Parameter:
    """One parameter's tensors, read in fp32 or wider and written unless the step is skipped."""

    def __init__(self, rule: Rule, call: Call, index: int) -> None:
        self.rule, self.call, self.index = rule, call, index
        self._skip = None if call.found_inf is None else call.found_inf.reshape(()) != 0
        self._stored = [tensors[index] for tensors in call.moments if tensors]
        param, scale = call.params[index], call.lr_scale
        self.dtype = torch.promote_types(param.dtype, torch.float32)
        self.value = param.to(self.dtype)
        if call.compensations:
            self.value = self.value + call.compensations[index]
        self.rate = call.settings.lr * (1 if scale is None else scale.reshape(()).to(self.dtype))

    def write(self, target: Tensor, value: Tensor) -> None:
        skip = self._skip
        target.copy_(value if skip is None else torch.where(skip, target, value.to(target.dtype)))

    def moments(self) -> list[Tensor]:
        if not self.call.offsets:
            return [tensor.to(self.dtype) for tensor in self._stored]
        offsets, kinds = self.call.offsets[self.index], self.rule.moments
        return [
            blocks.decode(codes, offsets[:, n], kinds[n].is_signed).to(self.dtype)
            for n, codes in enumerate(self._stored)
        ]

    def write_moments(self, moments: Tensors, step: Tensor) -> None:
        for n, (target, values) in enumerate(zip(self._stored, moments, strict=True)):
            if self.call.offsets:
                is_signed = self.rule.moments[n].is_signed
                divisor = self.rule.divisor_of(n, moments)
                values, offsets = blocks.encode(values, is_signed, step, divisor)
                self.write(self.call.offsets[self.index][:, n], offsets)
            self.write(target, values)

    def write_value(self, value: Tensor) -> None:
        self.write(param := self.call.params[self.index], value)
        if compensations := self.call.compensations:
            lost = value - force_rounding(param)
            self.write(compensations[self.index], lost.nan_to_num_(0.0, 0.0, 0.0))


def _first_pass(p: _Parameter) -> None:
    rule, call, settings = p.rule, p.call, p.call.settings
    grad = call.grads[p.index].to(p.dtype)
    if call.grad_scale is not None:
        grad = grad / call.grad_scale.reshape(())
        if call.unscale_grads:
            p.write(call.grads[p.index], grad)
    taken = call.steps[p.index].reshape(()).to(p.dtype)
    step = taken + 1
    if call.offsets:
        step = step.masked_fill(taken >= blocks.LAST_STEP, blocks.STEP_AFTER_LAST)
    grad = -grad if settings.maximize else grad
    value, *moments = rule.advance(p.value, grad, p.moments(), p.rate, step, settings)
    p.write_moments(moments, step)
    p.write(call.steps[p.index], step)
    if rule.direction is None:
        return p.write_value(value)
    direction = rule.direction(p.value, moments, step, settings)
    p.write(settings.squares[p.index], torch.stack([t.square().sum() for t in (value, direction)]))


def _second_pass(p: _Parameter) -> None:
    settings, step = p.call.settings, p.call.steps[p.index].reshape(()).to(p.dtype)
    direction = p.rule.direction(p.value, p.moments(), step, settings)  # type: ignore[misc]
    ratio = trust_ratios(
        settings.squares[p.index].to(p.dtype), settings.min_ratio, settings.max_ratio
    )
    p.write_value(p.value - p.rate * ratio * direction)


def trust_ratios(squares: Tensor, least: float, most: float) -> Tensor:
    """LAMB's trust ratios, from each row's squared norms. A ratio is 1 if either norm is zero."""
    own, direction = squares[..., 0].sqrt(), squares[..., 1].sqrt()
    return (own / direction).clamp(least, most).masked_fill((own == 0) | (direction == 0), 1)


def unpack(
    rule: Rule, params: Tensors, moments: Tensor, offsets: Tensor | None, steps: Tensor
) -> list[list[Tensor]]:
    """The lists of state for each parameter, as views of the packed state.

    `moments` has a row for each moment in use, in which the parameters' values are concatenated, as
    their blocks are in `offsets`. `steps` has one value for each parameter.
    """
    sizes = [param.numel() for param in params]
    rows = [
        [part.view(param.shape) for part, param in zip(row.split(sizes), params, strict=True)]
        for row in moments
    ]
    if len(rows) < len(rule.moments):  # the optional moment is not in use
        rows.append([])
    compensations: list[Tensor] = []
    split_offsets = [] if offsets is None else list(offsets.split(list(map(blocks.count, sizes))))
    return [*rows, compensations, split_offsets, list(steps.unbind())]
