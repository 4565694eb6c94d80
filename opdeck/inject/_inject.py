"""`inject_model`."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from opdeck.formats import save_model
from opdeck.nn import QuantizedLinear
from opdeck.parallel import local_slices, shard_model, speed_up_slices

from ._attention import swap_attention
from ._calibration import check_samples, in_passes, measure
from ._encoders import speed_up_encoders
from ._fusion import fuse_layers
from ._generation import speed_up_generation
from ._head import refine_head
from ._norms import swap_norms
from ._quantizing import check_mode, plan_quantization, quantize_layers
from ._surgery import Method, all_or_nothing
from ._verification import output_on, require_agreement

Model = TypeVar("Model", bound=nn.Module)


def inject_model(
    model: Model,
    *,
    injection_policy: Mapping[type, Any] | None = None,
    tp_size: int = 1,
    quantize: str | None = None,
    exclude: str | Iterable[str] = (),
    verify: Any = None,
    tolerance: float | None = None,
    calibration: Any = None,
) -> Model:
    """Put opdeck's kernels into `model`, in place, and return it. On any error it is unchanged.

    - `injection_policy` and `tp_size` split it over that many ranks.
    - `quantize` is "int8" or "int4", for every linear layer whose name `exclude` does not match.
    - `verify` is a sample input: a tensor, a tuple of arguments or a dict of keyword arguments.
      The output on it may change by `tolerance` times its norm.
    - `calibration` is a list of such samples. Weights are then rounded so that their errors cancel
      on inputs like these.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"inject_model takes a torch.nn.Module, not {type(model).__name__}")
    check_mode(quantize)
    plan = plan_quantization(model, quantize, exclude) if quantize else {}
    samples = [] if calibration is None else check_samples(calibration, quantize)
    passes = in_passes(model, plan) if samples else []
    before = None if verify is None else output_on(model, verify)
    with all_or_nothing(model):
        if injection_policy is not None or tp_size != 1:
            shard_model(model, injection_policy, tp_size)
        quantize_layers(model, plan, measured=measure(model, passes, samples))
        finish(model)
        if before is not None:
            require_agreement(before, output_on(model, verify), quantize, tolerance)
    return model


def finish(model: nn.Module) -> None:
    """The steps that need no weights, and follow sharding and quantizing."""
    swap_norms(model)
    refine_head(model)
    fuse_layers(model)
    speed_up_encoders(model)
    swap_attention(model)
    speed_up_slices(model)
    speed_up_generation(model)
    quantized = any(isinstance(module, QuantizedLinear) for module in model.modules())
    if quantized and hasattr(model, "tie_weights"):
        vars(model)["tie_weights"] = _keep_ties
    if quantized and hasattr(model, "save_pretrained") and not local_slices(model):
        # transformers' own would write a file that loads back with random weights.
        vars(model)["save_pretrained"] = _SavePretrained(model)


def _keep_ties(*args: Any, **kwargs: Any) -> None:
    """Quantizing kept every tie, and transformers' own method would look for float weights."""


class _SavePretrained(Method):
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        _save_pretrained(self.module, *args, **kwargs)


def _save_pretrained(
    model: nn.Module,
    save_directory: str,
    is_main_process: bool = True,
    push_to_hub: bool = False,
    **about_float_files: Any,
) -> None:
    if push_to_hub:
        raise ValueError("a quantized model cannot be pushed as it is saved; upload its folder")
    if is_main_process:
        save_model(model, save_directory)
