"""Finds the tensors that an operator writes to, and words the error for a write that is refused."""

from torch import Tensor

from opdeck._utils.schemas import written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload


def gives_views(func: OpOverload) -> bool:
    return func.is_view or func.name().startswith("aten::unsafe_split")


def written_by(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    # A collective's schema does not say that it writes.
    receives = func.namespace == "c10d" and func.name() != "c10d::send"
    return tensors_in(args[0]) if receives else written_tensors(func, args, kwargs)


def refusal(how: str = "changed in place") -> RuntimeError:
    """The error for a write that a quantized weight cannot take."""
    return RuntimeError(
        f"a quantized weight cannot be {how}: edit a copy from dequantize(), and then write the "
        "whole of it back with weight.copy_()"
    )
