"""What opdeck attaches to a model through official hooks: a quantizer, and a state-dict hook."""

import contextlib
import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.patching import MovedTargetError

from .release import using_internals

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def attach(model: nn.Module) -> None:
    """Give each `PreTrainedModel` inside `model` the hook and a quantizer, if it lacks them.

    Unlike `from_pretrained`, it does not set `is_quantized`. That flag only makes transformers
    refuse things that work, such as `half()`, or a compiled model in `Trainer`.
    """
    covered: set[nn.Module] = set()
    for part in pretrained_models(model):
        if _key_of_our_hook(part) is None:
            part.register_load_state_dict_pre_hook(load_state_dict_hook)
        if part not in covered and getattr(part, "hf_quantizer", None) is None:
            _attach_quantizer(part)
        covered.update(part.modules())


def rebind_hook(model: "PreTrainedModel") -> None:
    """Give a shallow copy its own hook, since the shared one raises once the original is gone."""
    hooks, key = model._load_state_dict_pre_hooks, _key_of_our_hook(model)
    if key is not None and hooks[key].module() is not model:
        model._load_state_dict_pre_hooks = hooks.copy()
        del model._load_state_dict_pre_hooks[key]
        model.register_load_state_dict_pre_hook(load_state_dict_hook)


def detach(model: nn.Module) -> None:
    """Remove a dequantized model's quantizer. The hook stays, so it still reads saved files."""
    for part in pretrained_models(model):
        if has_our_quantizer(part) or has_our_config(part):
            forget_quantizer(part)


def forget_quantizer(model: nn.Module) -> None:
    """Remove the attributes that `from_pretrained` sets on a quantized model, for any quantizer."""
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        with contextlib.suppress(AttributeError):
            delattr(model, name)
    for module in model.modules():
        with contextlib.suppress(AttributeError):
            del module.config.quantization_config  # type: ignore[union-attr]


def load_state_dict_hook(
    model: "PreTrainedModel", state_dict: dict[str, Tensor], prefix: str, *args: object
) -> None:
    """A pre-hook that lets `load_state_dict` take the tensors of a quantized model's files.

    That is how `Trainer` resumes. A model that opdeck has injected or loaded has it already. For
    any other, call `model.register_load_state_dict_pre_hook(load_state_dict_hook)`.
    """
    is_foreign = getattr(model, "hf_quantizer", None) is not None and not has_our_quantizer(model)
    own = (key for key in state_dict if key.startswith(prefix))
    scaled = [key.rpartition("_")[0] for key in own if key.endswith(("_scale", "_scheme"))]
    if is_foreign or not (names := [name for name in scaled if _has_codes(name, state_dict)]):
        return
    with using_internals("loading of a quantized file's tensors"):
        from .loading.state_dict import join_saved_weights

    join_saved_weights(model, state_dict, prefix, names)


load_state_dict_hook.__module__ = __package__  # its name in pickles


def has_quantized_weights(module: nn.Module) -> bool:
    from opdeck.quantization.weight import QuantizedWeight

    return any(isinstance(parameter, QuantizedWeight) for parameter in module.parameters())


def has_our_quantizer(model: "PreTrainedModel") -> bool:
    return _is_ours(getattr(getattr(model, "hf_quantizer", None), "quantization_config", None))


def has_our_config(model: "PreTrainedModel") -> bool:
    return _is_ours(getattr(model.config, "quantization_config", None))


def _key_of_our_hook(model: "PreTrainedModel") -> int | None:
    for key, wrapped in model._load_state_dict_pre_hooks.items():
        if getattr(wrapped, "hook", None) is load_state_dict_hook:
            return key
    return None


def _is_ours(quantization_config: object) -> bool:
    return getattr(quantization_config, "quant_method", None) == "opdeck"


def pretrained_models(model: nn.Module) -> "list[PreTrainedModel]":
    """The `PreTrainedModel`s inside `model`, outermost first.

    It does not import their base class, which takes seconds and may be needless.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def quantization_mode(model: nn.Module) -> str | None:
    """The `quantize` argument that describes the model's weights, or None if all are float."""
    from opdeck.quantization.weight import QuantizedWeight

    bits = {weight.bits for weight in model.parameters() if isinstance(weight, QuantizedWeight)}
    if not bits:
        return None
    return "int8" if bits == {8} else "int4"


def _attach_quantizer(model: "PreTrainedModel") -> None:
    if (mode := quantization_mode(model)) is None:
        return
    # With a release that opdeck refuses, the model still runs, and saving it says what is wrong.
    with tolerating(ImportError, AttributeError, TypeError, MovedTargetError):
        from transformers.quantizers import AutoHfQuantizer

        from .config import QuantizationConfig

        model.hf_quantizer = AutoHfQuantizer.from_config(QuantizationConfig(mode))


def _has_codes(name: str, tensors: dict[str, Tensor]) -> bool:
    is_packed = f"{name}_packed" in tensors or f"{name}_tiles" in tensors
    return is_packed or getattr(tensors.get(name), "dtype", None) is torch.int8
