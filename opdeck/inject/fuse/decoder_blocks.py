"""Shorter forward passes for quantized Llama-style layers.

At one token, a layer's time outside its weights goes to some forty small torch calls. These
forwards make about ten. Each checks on every call that the code it stands for is unchanged and that
nothing would notice the difference, and otherwise runs the layer's own code. The modules keep their
classes, children and state dicts.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.methods import Method
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_library_function
from opdeck.graphs.obstacles import foreign_hooks, is_plain_inference
from opdeck.inject.rollback import is_unpatched
from opdeck.nn import QuantizedLinear
from opdeck.ops.activation import gated_silu
from opdeck.ops.norm import add_rms_norm
from opdeck.ops.rotary import split_rotary
from opdeck.parallel.shards.scope import own_method
from opdeck.quantization.weight import multiply_together

from .attention import attend, has_unknown_options, implementation_of
from .norms import TransformersRMSNorm
from .verification import Verdicts

_ROWS_IN_PIECE = 128
# The families whose layers are tried.
_KNOWN = re.compile(
    r"transformers\.models\.\w+\.\w+\.(?:Llama|Mistral|Mixtral|Qwen2Moe|Qwen2)(\w+)"
)
# transformers has had both names for the cache. Any other parameter means unknown code.
_CACHE_NAMES = ("cache", "past_key_values")
_PLAIN_CACHES = ("DynamicCache", "KVCache", "UnchangingCache", "_TrialCache")
_ATTENTION_PARAMETERS = {"hidden_states", "position_embeddings", "attention_mask", "kwargs"}
_LAYER_PARAMETERS = {*_ATTENTION_PARAMETERS, "position_ids", "use_cache"}


def fuse_layers(model: nn.Module) -> None:
    verdicts = Verdicts()
    for module in filter(is_unpatched, model.modules()):
        known = _KNOWN.fullmatch(f"{type(module).__module__}.{type(module).__name__}")
        fusion = _FUSIONS.get(known[1]) if known else None
        if fusion and any(isinstance(m, QuantizedLinear) for m in module.modules()):
            parameters = set(inspect.signature(module.forward).parameters)
            is_known = parameters - set(_CACHE_NAMES) == fusion.parameters
            if is_known and verdicts.of(fusion, module).passed:
                vars(module)["forward"] = fusion(module, verdicts)


def _can_bypass(module: Any, kind: Any) -> bool:
    if type(module) is not kind or foreign_hooks(module) or not is_library_function(kind.forward):
        return False
    if "forward" in module.__dict__ and own_method(module, "forward") is not None:
        return False
    hooks = module._forward_pre_hooks  # tensor parallelism has some that only serve gradients
    return not hooks or all(getattr(hook, "backward_only", False) for hook in hooks.values())


def in_pieces(block: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Runs a feed-forward block on so few rows at a time that its wide values stay in the cache."""
    pieces = x.shape[:-1].numel() // (_ROWS_IN_PIECE * torch.get_num_threads())
    if pieces < 2 or not x.is_cpu:
        return block(x)
    results = [block(rows) for rows in x.flatten(0, -2).tensor_split(pieces)]
    if results[0] is None:
        return None
    return torch.cat(results).unflatten(0, x.shape[:-1])


class Fusion(Method):
    """`fused` gives None where the module's own code must run."""

    parameters: set[str]
    fused: Any

    def __init__(self, module: nn.Module, verdicts: Verdicts) -> None:
        self.__setstate__({"module": module, "verdicts": verdicts})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "verdicts": self._verdicts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._verdicts: Verdicts = state.get("verdicts", Verdicts())
        self._proof: tuple[Guard, bool] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, output = self.module, None
        if is_plain_inference() and self._computes_the_same(module):
            output = self.fused(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs) if output is None else output

    def _computes_the_same(self, module: nn.Module) -> bool:
        proof = self._proof
        if proof is None or not proof[0].holds(module):
            verdict = self._verdicts.of(type(self), module)
            proof = self._proof = Guard(verdict.guard.trace, module, tensors=False), verdict.passed
        return proof[1]

    def project(self, x: Tensor, layers: tuple[Any, ...]) -> Tensor | None:
        """The layers' outputs side by side from one call, or None if each needs its own."""
        weights, biases = [], []
        for layer in layers:
            if not _can_bypass(layer, QuantizedLinear):
                return None
            parameters = layer._parameters  # ten times as fast as a module's attributes
            weights.append(parameters["weight"])
            if (bias := parameters["bias"]) is not None:
                biases.append(bias)
        return multiply_together(x, weights, biases) if len(biases) in (0, len(layers)) else None


class _FeedForward(Fusion):
    parameters = {"x"}  # noqa: RUF012

    def fused(self, x: Tensor) -> Tensor | None:
        children = self.module._modules
        kind = type(activation := children["act_fn"])
        if kind.__name__ not in ("SiLU", "SiLUActivation") or not _can_bypass(activation, kind):
            return None
        layers, down = (children["gate_proj"], children["up_proj"]), children["down_proj"]

        def block(rows: Tensor) -> Any:
            both = self.project(rows, layers)
            return None if both is None else down(gated_silu(both))

        return in_pieces(block, x) if _can_bypass(down, QuantizedLinear) else block(x)


class _Attention(Fusion):
    parameters = _ATTENTION_PARAMETERS

    def fused(
        self,
        *by_position: Any,
        hidden_states: Any = None,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        output_attentions: bool = False,
        is_causal: bool | None = None,
        **options: Any,
    ) -> tuple[Tensor, None] | None:
        children = (module := self.module)._modules
        cache = past_key_values if cache is None else cache
        if (
            by_position
            or module.training
            or output_attentions
            or has_unknown_options(options)
            or not (module.is_causal if is_causal is None else is_causal)
            or implementation_of(module.config) != "sdpa"
            or not (cache is None or type(cache).__name__ in _PLAIN_CACHES)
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


class _DecoderLayer(Fusion):
    parameters = _LAYER_PARAMETERS

    def fused(self, hidden_states: Tensor, *by_position: Any, **kwargs: Any) -> Tensor | None:
        children = self.module._modules
        norm = children["post_attention_layernorm"]
        if (
            by_position
            or "attention_mask" not in kwargs
            or not _can_bypass(norm, TransformersRMSNorm)
            or norm.is_patched()
        ):
            return None
        if (weight := norm._parameters["weight"]).dtype is not hidden_states.dtype:
            return None
        normed = children["input_layernorm"](hidden_states)
        attended = children["self_attn"](hidden_states=normed, **kwargs)[0]
        normed, residual = add_rms_norm(attended, hidden_states, weight, norm.epsilon)
        return residual.add_(children["mlp"](normed))


_FUSIONS: dict[str, type[Fusion]] = {
    "MLP": _FeedForward,
    "Attention": _Attention,
    "DecoderLayer": _DecoderLayer,
}
