"""Shorter forward passes for quantized Llama-style layers.

At one token, a layer's time outside its weights goes to some forty small torch calls. These
forwards make about ten.
"""

import inspect
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import Cache, DynamicCache

from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.attention import attend
from opdeck.inject.families.registry import FAMILIES, is_model_class
from opdeck.inject.norms import SwappedRMSNorm
from opdeck.nn.layers import is_bare_product
from opdeck.ops.activation import gated_silu
from opdeck.ops.norm import add_rms_norm
from opdeck.ops.rotary import split_rotary

from .attention import has_unknown_options, uses_sdpa
from .fused_block import FusedBlock, can_bypass, in_pieces
from .verification import TrialCache

# Their `update` needs only the keys and values.
_PLAIN_CACHES = (DynamicCache, TrialCache)
_CACHE_NAMES = {"cache", "past_key_values"}  # the second in transformers 5.17
_ATTENTION_PARAMETERS = frozenset(
    {"hidden_states", "position_embeddings", "attention_mask", "kwargs"}
)


class _DecoderBlock(FusedBlock):
    parameters: ClassVar[frozenset[str]]  # any other, but for the cache, means unknown code

    def applies(self) -> bool:
        parameters = inspect.signature(self.module.forward).parameters.keys()
        return parameters - _CACHE_NAMES == self.parameters and super().applies()


class _FeedForward(_DecoderBlock):
    parameters = frozenset({"x"})

    def fused(self, x: Tensor) -> Tensor | None:
        children = self.module._modules
        is_silu = type(activation := children["act_fn"]).__name__ in ("SiLU", "SiLUActivation")
        if not (is_silu and can_bypass(activation)):
            return None
        layers, down = (children["gate_proj"], children["up_proj"]), children["down_proj"]

        def block(rows: Tensor) -> Tensor | None:
            both = self.project(rows, layers)
            return None if both is None else down(gated_silu(both))

        return in_pieces(block, x) if is_bare_product(down) and can_bypass(down) else block(x)


class _Attention(_DecoderBlock):
    parameters = _ATTENTION_PARAMETERS

    def fused(
        self,
        *by_position: Any,
        hidden_states: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        output_attentions: bool = False,
        is_causal: bool | None = None,
        **options: Any,
    ) -> tuple[Tensor, None] | None:
        children = (module := self.module)._modules
        cache = past_key_values if cache is None else cache
        if (
            by_position
            or hidden_states is None
            or position_embeddings is None
            or module.training
            or output_attentions
            or has_unknown_options(options)
            or not (module.is_causal if is_causal is None else is_causal)
            or not uses_sdpa(module.config)
            or not (cache is None or type(cache) in _PLAIN_CACHES)
        ):
            return None
        layers = (children["q_proj"], children["k_proj"], children["v_proj"])
        if (qkv := self.project(hidden_states, layers)) is None:
            return None
        heads = layers[0].out_features // module.head_dim
        kv_heads = layers[1].out_features // module.head_dim
        cos, sin = position_embeddings
        query, key, value = split_rotary(qkv, cos, sin, heads, kv_heads)
        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx)
        attended = attend(query, key, value, attention_mask, module.scaling, True)
        return children["o_proj"](attended), None


class _DecoderLayer(_DecoderBlock):
    parameters = _ATTENTION_PARAMETERS | {"position_ids", "use_cache"}

    def fused(self, hidden_states: Tensor, *by_position: Any, **kwargs: Any) -> Tensor | None:
        children = self.module._modules
        norm = children["post_attention_layernorm"]
        if (
            by_position
            or "attention_mask" not in kwargs
            or type(norm) is not SwappedRMSNorm
            or not can_bypass(norm)
            or not is_library_function(norm.stock_class.forward)
        ):
            return None
        weight = norm._parameters["weight"]
        if weight is None or weight.dtype is not hidden_states.dtype:
            return None
        normed = children["input_layernorm"](hidden_states)
        attended = children["self_attn"](hidden_states=normed, **kwargs)[0]
        normed, residual = add_rms_norm(attended, hidden_states, weight, norm.epsilon)
        return residual.add_(children["mlp"](normed))


_BY_SUFFIX = {"MLP": _FeedForward, "Attention": _Attention, "DecoderLayer": _DecoderLayer}
_BY_NAME = {
    family.prefix + suffix: block
    for family in FAMILIES.values()
    if family.fuses_decoder_layers
    for suffix, block in _BY_SUFFIX.items()
}


def decoder_block_for(kind: type[nn.Module]) -> type[FusedBlock] | None:
    """It goes by the class's name, since multimodal models have copies of a family's blocks."""
    return _BY_NAME.get(kind.__name__) if is_model_class(kind) else None
