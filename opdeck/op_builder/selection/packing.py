"""Chooses the layout in which a target stores quantized weights."""

from opdeck._utils.text import unknown
from opdeck.op_builder.contract.kernel import NO_KERNEL, REFERENCE
from opdeck.op_builder.contract.target import WEIGHT_PACKINGS
from opdeck.op_builder.contract.technology import Technology

from .builder import OpBuilder
from .technologies import own_technologies, technologies_of

# The matmul operator for each packing that needs a kernel. "rows" needs none.
_PRODUCTS = {"tiles": "quantized_linear", "planes": "planar_linear"}


def weight_packing(linear: OpBuilder) -> str:
    """The packing that the target names, or else the one that its `linear` kernels read."""
    target = linear.target
    if chosen := target.weight_packing:
        if chosen not in WEIGHT_PACKINGS:
            problem = unknown(chosen, "packing", WEIGHT_PACKINGS)
            raise ValueError(f"{target.name}'s weight_packing is {problem}")
        return chosen
    read = {each.weight_packing for each in technologies_of(target) if each.sources_for(linear)}
    if linear.NAME in target.kernels:
        read.add(Technology.weight_packing)
    for packing, product in _PRODUCTS.items():
        # Converting a file on the CPU must not need a compiler, so no kernel is built there.
        if packing in read and (target.device_type == "cpu" or _has_kernel(linear, product)):
            return packing
    return "rows"


def reads_compact(linear: OpBuilder) -> bool:
    """Whether the kernel for the target's packing also implements the matmul on compact tiles."""
    target, product_operator = linear.target, _PRODUCTS.get(weight_packing(linear))
    if product_operator is None:
        return False
    if target.device_type == "cpu" and linear.NAME not in target.kernels:
        serving = (each for each in technologies_of(target) if each.sources_for(linear))
        if all(each.name in own_technologies() for each in serving):  # so nothing is compiled
            return True
    kernels = linear.kernel().operators
    product = "compact_linear" if target.device_type == "cpu" else "compact_device_linear"
    return kernels[product] == kernels.get(product_operator, kernels[product])


def _has_kernel(linear: OpBuilder, operator: str) -> bool:
    """Whether a kernel has loaded and passed its check. An installed compiler may not work."""
    return linear.kernel().operators[operator] not in (REFERENCE, NO_KERNEL)
