"""Runs a module that computes SiLU or a GELU on opdeck's kernel.

No kernel can match torch's bit for bit: torch's own results differ between the vectorized body of a
tensor and its tail. So a graph pass can fuse an activation only if eager calls use opdeck's too.
"""

import sys
from functools import partial

import torch
from torch import Tensor

from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.modes import is_plain_inference
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.activation.operators import ActivationBuilder, bias_activation
from opdeck.ops.activation.reference import KINDS, activated

from .methods import FastPath

_KINDS = [KINDS.index(name) for name in ("silu", "gelu", "gelu_tanh")]


class KernelActivation(FastPath):
    name = "forward"
    _trial: tuple[GuardedCheck, list[int]] | None = None  # with the kind that it found, if any

    def applies(self) -> bool:
        module = self.module
        if module._parameters or module._modules or _is_global(module):
            return False
        return self._kind() is not None

    def __call__(self, *args: object, **kwargs: object) -> object:
        is_plain = is_plain_inference() and len(args) == 1 and not kwargs
        if is_plain and suits_activation_kernel(args[0]) and (kind := self._kind()) is not None:
            return bias_activation(args[0], None, kind, False)
        module = self.module
        return type(module).forward(module, *args, **kwargs)

    def _kind(self) -> int | None:
        module, trial = self.module, self._trial
        if trial is None or not trial[0].guard.holds(module):
            found: list[int] = []
            trial = self._trial = GuardedCheck(partial(_find_kind, module, found), module), found
        return trial[1][0] if trial[0].passed else None


def _is_global(module: torch.nn.Module) -> bool:
    """Whether the module is a global of its library, which other models may share."""
    home = vars(sys.modules[type(module).__module__])
    return any(value is module for value in home.values())


def suits_activation_kernel(x: object) -> bool:
    """Whether the kernel takes `x`, and its contiguous result has the strides of torch's."""
    if type(x) is not Tensor or x.dtype not in FLOAT_TYPES or not x.dim() or x.is_meta:
        return False
    if x.layout is not torch.strided or x.is_nested:
        return False
    if not x.is_contiguous():
        strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
        if strides != sorted(strides, reverse=True):
            return False
    return has_kernel(ActivationBuilder, "bias_activation", "cpu" if x.is_cpu else x.device.type)


def _find_kind(module: torch.nn.Module, found: list[int], recording: Recording) -> bool:
    """Check which activation the module computes, and that it neither clamps nor works in place."""
    x = torch.linspace(-12, 12, 120, dtype=torch.float64, device="cpu").sinh().view(2, 3, -1)
    probe, given = shallow_copy(module), x.clone()
    with recording():
        y = type(probe).forward(probe, given)
    for kind in _KINDS:
        expected = activated(x, None, kind, False)
        if y.shape == x.shape and torch.allclose(y, expected, rtol=1e-7, atol=1e-7):
            found.append(kind)
    return bool(found) and torch.equal(given, x)
