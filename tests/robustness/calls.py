"""Every op's samples through torch's dispatcher, which is the way that users' calls take."""

import torch

from opdeck.op_builder import Kernel, all_ops, check_kernel
from opdeck.op_builder.selection.dispatch import kernels_in_use
from opdeck.op_builder.selection.harness import check_sample, samples_of


def dispatched(builder):
    operators = getattr(torch.ops, builder.namespace)
    return Kernel("", {name: getattr(operators, name).default for name in builder.kernel_operators})


def check_op(builder):
    """Runs the quick samples, and the largest, which a kernel spreads over torch's threads."""
    kernel = dispatched(builder)
    check_kernel(builder, kernel, quick=True)
    check_sample(builder, kernel, max(samples_of(builder), key=_size))
    return kernels_in_use([builder])[builder.NAME].name


def check_every_op():
    return {name: check_op(builder) for name, builder in all_ops().items()}


def _size(sample):
    first = sample.args[0]
    return sum(tensor.numel() for tensor in (first if isinstance(first, list) else [first]))
