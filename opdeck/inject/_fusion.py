"""Shorter forward passes for quantized Llama-style layers.

At one token, a layer's time outside its weights goes to some forty small torch calls. These
forwards make about ten. Each checks on every call that nothing would notice the difference, and
otherwise runs the layer's own code. The modules keep their classes, children and state dicts.
"""

import inspect
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from opdeck.nn import QuantizedLinear  # also defines the operators below
from opdeck.ops._gradients import is_transformed

from ._norms import TransformersRMSNorm
from ._surgery import is_unpatched

_quantized_linears = torch.ops.opdeck.quantized_linears.default
_gated_silu = torch.ops.opdeck.gated_silu.default
_split_rotary = torch.ops.opdeck.split_rotary.default
_decode_attention = torch.ops.opdeck.decode_attention.default
_add_norm = torch.ops.opdeck.add_norm.default

# The families whose layers were read and found to be the same.
_KNOWN = re.compile(r"transformers\.models\.\w+\.\w+\.(?:Llama|Mistral|Qwen2)(\w+)")
# transformers has had both names for the cache. Any other parameter means unknown code.
_CACHE_NAMES = ("cache", "past_key_values")
_ATTENTION_PARAMETERS = {"hidden_states", "position_embeddings", "attention_mask", "kwargs"}
_LAYER_PARAMETERS = {*_ATTENTION_PARAMETERS, "position_ids", "use_cache"}


def fuse_layers(model: nn.Module) -> None:
    for module in filter(is_unpatched, model.modules()):
        known = _KNOWN.fullmatch(f"{type(module).__module__}.{type(module).__name__}")
        fusion = _FUSIONS.get(known[1]) if known else None
        if fusion and any(isinstance(m, QuantizedLinear) for m in module.modules()):
            parameters = set(inspect.signature(module.forward).parameters)
            if parameters - set(_CACHE_NAMES) == fusion.parameters:
                vars(module)["forward"] = fusion(module)


def _is_plain_inference() -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or is_transformed()
        or torch._C._is_any_autocast_enabled()
        or module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
    )


def _can_bypass(module: Any, kind: Any) -> bool:
    if type(module) is not kind or module._forward_hooks or "forward" in module.__dict__:
        return False
    hooks = module._forward_pre_hooks  # tensor parallelism has some that only serve gradients
    return not hooks or all(getattr(hook, "backward_only", False) for hook in hooks.values())


def _project(x: Tensor, layers: tuple[Any, ...]) -> Tensor | None:
    """The layers' outputs side by side from one call, or None if each needs its own."""
    weights, biases, sizes = [], [], []
    for layer in layers:
        if not _can_bypass(layer, QuantizedLinear) or layer._layout[1:] != layers[0]._layout[1:]:
            return None
        parameters = layer._parameters  # ten times as fast as a module's attributes
        weights.append(parameters["packed"])
        sizes.append(layer._layout[0])
        if (bias := parameters["bias"]) is not None:
            biases.append(bias)
    if len(biases) not in (0, len(layers)):
        return None
    return _quantized_linears(x, weights, biases, sizes, *layers[0]._layout[1:])


class _Fusion:
    """An object and no closure, so that a copied or pickled model gets its own."""

    parameters: set[str]

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)


class _FeedForward(_Fusion):
    parameters = {"x"}  # noqa: RUF012

    def __call__(self, x: Tensor) -> Tensor:
        if _is_plain_inference():
            children = self.module._modules
            kind = type(activation := children["act_fn"])
            if kind.__name__ in ("SiLU", "SiLUActivation") and _can_bypass(activation, kind):
                both = _project(x, (children["gate_proj"], children["up_proj"]))
                if both is not None:
                    return children["down_proj"](_gated_silu(both))
        return self.stock(x)


class _Attention(_Fusion):
    parameters = _ATTENTION_PARAMETERS

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_plain_inference() and not args and (output := self._attend(**kwargs)) is not None:
            return output, None
        return self.stock(*args, **kwargs)

    def _attend(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        output_attentions: bool = False,
        is_causal: bool | None = None,
        **_: Any,
    ) -> Tensor | None:
        module, children = self.module, self.module._modules
        cache = past_key_values if cache is None else cache
        if (
            module.training
            or output_attentions
            or not (module.is_causal if is_causal is None else is_causal)
            or module.config._attn_implementation != "sdpa"
            or not (cache is None or type(cache).__name__ == "DynamicCache")
        ):
            return None
        layers = (children["q_proj"], children["k_proj"], children["v_proj"])
        if (qkv := _project(hidden_states, layers)) is None:
            return None
        heads = layers[0].out_features // module.head_dim
        kv_heads = layers[1].out_features // module.head_dim
        query, key, value = _split_rotary(qkv, *position_embeddings, heads, kv_heads)
        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx)
        return children["o_proj"](_attention(query, key, value, attention_mask, module.scaling))


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float) -> Tensor:
    one_token = query.shape[2] == 1
    if one_token and query.is_cpu and (mask is None or _is_padding_mask(mask)):
        return _decode_attention(query, key, value, mask, scale)
    causal = mask is None and not one_token
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).flatten(2)


def _is_padding_mask(mask: Tensor) -> bool:
    return mask.dtype is torch.bool and mask.dim() == 4 and mask.shape[1] == 1


class _DecoderLayer(_Fusion):
    parameters = _LAYER_PARAMETERS

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        children = self.module._modules
        norm = children["post_attention_layernorm"]
        if not (_is_plain_inference() and _can_bypass(norm, TransformersRMSNorm)) or args:
            return self.stock(hidden_states, *args, **kwargs)
        weight = norm._parameters["weight"]
        if weight.dtype is not hidden_states.dtype or "attention_mask" not in kwargs:
            return self.stock(hidden_states, **kwargs)
        normed = children["input_layernorm"](hidden_states)
        attended = children["self_attn"](hidden_states=normed, **kwargs)[0]
        normed, residual = _add_norm(attended, hidden_states, weight, None, norm.eps, True)
        return residual.add_(children["mlp"](normed))


_FUSIONS: dict[str, type[_Fusion]] = {
    "MLP": _FeedForward,
    "Attention": _Attention,
    "DecoderLayer": _DecoderLayer,
}
