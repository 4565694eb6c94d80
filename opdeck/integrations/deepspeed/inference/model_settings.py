"""Reads a model's own settings, where DeepSpeed's policies assume fixed ones."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from opdeck.ops.activation import bias_activation

if TYPE_CHECKING:
    from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention

# The name of one of the `activation` op's functions, or else the model's own.
Activation = str | Callable[[Tensor], Tensor]

_ATTRIBUTE = re.compile(r"(\w+_)?(act|activation|gelu)(_(fn|func|impl))?")
# The transformers settings that injected layers ignore, each with the value that they assume.
_FIXED: dict[str, object] = {
    "add_cross_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "do_layer_norm_before": True,
    "enable_bias": True,
    "layer_norm_elementwise_affine": True,
    "mlp_bias": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
}


def activation_of(layer: nn.Module) -> Activation | None:
    """The layer's activation, or None if its forward pass calls one of torch's directly."""
    for module in layer.modules():
        if getattr(module, "bias_gelu_fusion", False):  # Megatron then ignores its own function
            return "gelu_tanh"
        for name, member in (*module.named_children(), *vars(module).items()):
            if _ATTRIBUTE.fullmatch(name) and callable(member):
                return _name_of(member) or member
    return None


def _name_of(function: Callable[[Tensor], Tensor]) -> str | None:
    """Identifies the function by its values, since one activation goes by many names."""
    if isinstance(function, nn.Module) and function.state_dict():
        return None
    x = torch.linspace(-16, 16, 257, dtype=torch.float32, device="cpu")
    values = function(x.clone())
    for name in ("gelu", "gelu_tanh", "relu", "silu"):
        known = bias_activation(x, None, name)
        # The two GELUs differ by up to 5e-4.
        if values.shape == x.shape and torch.allclose(values, known, rtol=0, atol=1e-5):
            return name
    return None


def refuse_unsupported(settings: object, layer: nn.Module, is_causal: bool) -> None:
    """Raises if the model's configuration asks for what the injected layer would leave out."""
    if not isinstance(kind := getattr(settings, "model_type", None), str):
        return  # it is not from transformers
    fixed = dict(_FIXED)
    if not is_causal:
        fixed["is_decoder"] = False
    if kind == "llama":
        fixed["attention_bias"] = False
        fixed["num_key_value_heads"] = getattr(settings, "num_attention_heads", None)
    asked = {name: getattr(settings, name, value) for name, value in fixed.items()}
    unsupported = {name: value for name, value in asked.items() if value not in (fixed[name], None)}
    scaling = getattr(settings, "rope_scaling", None) or {}
    if scaling.get("rope_type", scaling.get("type", "default")) != "default":
        unsupported["rope_scaling"] = scaling
    if unsupported:
        named = ", ".join(f"{name}={value!r}" for name, value in unsupported.items())
        raise ValueError(
            f"DeepSpeed's injected layer cannot compute a {type(layer).__name__} with {named}: "
            "pass replace_with_kernel_inject=False, or use opdeck.inject_model"
        )


def apply_settings(settings: object, attention: "DeepSpeedSelfAttention", index: int) -> None:
    """Applies the configuration's settings that DeepSpeed's layer supports but does not read."""
    config = attention.config  # the whole layer's
    if getattr(settings, "use_parallel_residual", True) is False:
        config.mlp_after_attn = True
    config.rope_theta = getattr(settings, "rotary_emb_base", config.rope_theta)
    if getattr(settings, "model_type", None) == "distilbert":
        config.pre_layer_norm = False
    # Scores are divided by the square of this factor.
    if getattr(settings, "scale_attn_weights", True) is False:
        attention.norm_factor = 1.0
    if getattr(settings, "scale_attn_by_inverse_layer_idx", False):
        attention.norm_factor *= (index + 1) ** 0.5
