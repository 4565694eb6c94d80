"""Compares a model's output on a sample before and after injection."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from opdeck._utils.errors import VerificationError

# A model's input: one tensor, its arguments or its keyword arguments.
Sample = Tensor | tuple[object, ...] | Mapping[str, object]

# The default tolerances, as fractions of the original output's norm.
_TOLERANCES = {"int8": 0.1, "int4": 0.5}
_FP32_TOLERANCE = 1e-4


def run_on(model: nn.Module, sample: Sample) -> object:
    """The model's output, in evaluation mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            if isinstance(sample, Mapping):
                return model(**sample)
            return model(*sample) if isinstance(sample, tuple) else model(sample)
    finally:
        for module, training in modes:
            module.training = training


def output_on(model: nn.Module, sample: Sample) -> Tensor:
    """The logits, or else the first float tensor of the output."""
    if isinstance(output := run_on(model, sample), Mapping):
        output = [output.get("logits"), *output.values()]
    for value in output if isinstance(output, (list, tuple)) else [output]:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
    raise ValueError("verify: the model's output holds no float tensor")


def require_agreement(
    before: Tensor, after: Tensor, quantize: str | None, tolerance: float | None
) -> None:
    if tolerance is None:
        rounding = max(_FP32_TOLERANCE, 8 * torch.finfo(before.dtype).eps)
        tolerance = max(rounding, _TOLERANCES.get(quantize or "", 0.0))
    if before.shape != after.shape:
        problem = f"has shape {list(after.shape)}, not {list(before.shape)}"
    else:
        before, after = before.cpu().double(), after.cpu().double()
        difference = (after - before).where(after != before, 0.0)  # a masked logit is infinite
        error = float(difference.norm() / before.nan_to_num(0.0, 0.0, 0.0).norm().clamp(min=1e-300))
        if error <= tolerance:
            return
        problem = f"differs by {error:.3g} of its norm, over the tolerance of {tolerance:g}"
    raise VerificationError(f"the injected model's output {problem}; the model was left as it was")
