"""Serves transformers' attention with our kernels, through its `AttentionInterface`."""

import sys
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES
from opdeck.graphs.guards.trace import is_library_function
from opdeck.graphs.guards.verdict import Recording, Verdict
from opdeck.graphs.obstacles import is_plain_inference
from opdeck.inject.families.registry import decoding_of, encoder_layer_of
from opdeck.ops.attention import (
    decode_attention,
    has_decoding_kernel,
    has_tiled_kernel,
    tiled_attention,
)

_NAME = "opdeck"
# transformers' own functions ignore these too. Any other number may have a meaning.
_IGNORED = {"position_ids", "cache_position", "encoder_hidden_states", "token_type_ids"}
_verdicts: dict[tuple[Callable[..., Any], bool], Verdict] = {}


class AttentionConfig:
    """The model's configuration as one attention module sees it.

    It names our implementation for the calls that we take. The model's own configuration keeps
    its name, since masks, `Trainer` and other models that share it all go by that.
    """

    config: Any
    replaced: str

    def __init__(self, config: Any, replaced: str) -> None:
        vars(self).update(config=config, replaced=replaced)

    @property
    def _attn_implementation(self) -> str:
        name = self.config._attn_implementation
        return _registered() if name == self.replaced and is_plain_inference() else name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "config":  # as when it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.config, name, value)


def implementation_of(config: Any) -> str:
    return (config.config if type(config) is AttentionConfig else config)._attn_implementation


def swap_attention(model: nn.Module) -> None:
    for module in model.modules():
        decoding, config = decoding_of(module), vars(module).get("config")
        is_known = decoding or encoder_layer_of(module)
        is_new = config is not None and type(config) is not AttentionConfig
        if is_known and is_new and type(module).__name__.endswith("Attention"):
            replaced = decoding.attention if decoding else "sdpa"
            vars(module)["config"] = AttentionConfig(config, replaced)


def _registered() -> str:
    """At each use, since a program may put the registry back as it found it."""
    _interface().register(_NAME, _attention_function)
    return _NAME


@cache
def _interface() -> Any:
    from transformers import AttentionInterface

    return AttentionInterface


def _attention_function(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *more: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    config, source = module.config, sys.modules[type(module).__module__]
    stock = source.ALL_ATTENTION_FUNCTIONS.get(config.replaced) or source.eager_attention_forward
    options = dict(kwargs)
    scale, cap, bias = (options.pop(n, None) for n in ("scaling", "softcap", "position_bias"))
    is_eager = config.replaced == "eager"
    gives_weights = is_eager and (module._forward_hooks or mask is None)
    if not (
        more
        or gives_weights
        or options.pop("dropout", 0)
        or options.get("output_attentions")
        or (cap is not None and not is_eager)  # which transformers refuses
        or has_unknown_options(options)
        or not _is_unpatched(stock, is_eager)
    ):
        causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        if (output := _ours(query, key, value, mask, scale, causal, bias, cap)) is not None:
            return output.unflatten(2, (query.shape[1], value.shape[3])), None
    return stock(module, query, key, value, mask, *more, **kwargs)


def has_unknown_options(options: dict[str, Any]) -> bool:
    return any(isinstance(v, (Tensor, float)) and n not in _IGNORED for n, v in options.items())


def _is_unpatched(function: Callable[..., Any], is_eager: bool) -> bool:
    """Whether transformers' attention function is the libraries' code, and agrees with ours."""
    if not is_library_function(function):
        return False
    verdict = _verdicts.get((function, is_eager))
    if verdict is None or not verdict.guard.holds():
        verdict = _verdicts[function, is_eager] = Verdict(partial(_agrees, function, is_eager))
    return verdict.passed


def _agrees(function: Callable[..., Any], is_eager: bool, recording: Recording) -> bool:
    module = SimpleNamespace(num_key_value_groups=2, is_causal=True, training=False)
    heads = torch.arange(64, dtype=torch.float64).sin().view(1, 4, 2, 8)
    queries, keys, values = heads.split((2, 1, 1), 1)
    causal = values.new_full((1, 1, 2, 2), -torch.inf).triu(1)
    # Only eager attention caps its scores, and only the other kind is causal without a mask.
    options = {"dropout": 0.0, "scaling": 0.5, **({"softcap": 1.0} if is_eager else {})}
    for length, is_masked in ((2, is_eager), (2, True), (1, True)):
        query, mask = queries[:, :, :length], causal[:, :, :length]
        with recording():
            actual, _ = function(
                module, query, keys, values, mask if is_masked else None, **options
            )
        scores = query @ keys.mT * 0.5
        expected = ((scores.tanh() if is_eager else scores) + mask).softmax(-1) @ values
        torch.testing.assert_close(actual, expected.transpose(1, 2), rtol=1e-5, atol=1e-5)
    return True


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float, causal: bool
) -> Tensor:
    """transformers' "sdpa" on any device, as `[batch, length, heads * size]`."""
    if (output := _ours(query, key, value, mask, scale, causal)) is not None:
        return output
    causal = causal and mask is None and query.shape[2] > 1
    sharers = query.shape[1] // key.shape[1]
    # Of a GPU's fused kernels, the one for shared heads takes no mask and no fp32.
    if sharers > 1 and not query.is_cpu and (mask is not None or query.dtype not in HALF_TYPES):
        key, value = (tensor.repeat_interleave(sharers, 1) for tensor in (key, value))
    is_grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=is_grouped
    )
    return output.transpose(1, 2).flatten(2)


def _ours(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scale: float | None,
    causal: bool,
    bias: Any = None,
    cap: float | None = None,
) -> Tensor | None:
    dtype, length, tokens = query.dtype, query.shape[2], key.shape[2]
    if not (
        type(query) is Tensor
        and dtype in FLOAT_TYPES
        and key.dtype is value.dtype is dtype
        and len(query) == len(key)
        and (mask is None or _covers(mask, tokens, (torch.bool, dtype)))
        and (bias is None or _covers(bias, tokens, (dtype,)))
    ):
        return None
    if not query.is_cpu:
        return None if bias is not None or cap else _one_token(query, key, value, mask, scale)
    if not has_tiled_kernel():
        return None
    causal = causal and mask is None and length > 1
    if causal and tokens != length:  # a prompt in a static cache, whose later places are empty
        key, value = key[:, :, :length], value[:, :, :length]
        bias = bias if bias is None else bias[..., :length]
    if mask is not None and mask.dtype is dtype:
        mask, bias = None, mask if bias is None else mask + bias
    return tiled_attention(query, key, value, mask, bias, scale=scale, causal=causal, softcap=cap)


def _one_token(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any) -> Tensor | None:
    if query.shape[2] != 1 or value.shape != key.shape or query.is_meta:
        return None
    if mask is not None and (mask.dtype is not torch.bool or mask.shape[1:3] != (1, 1)):
        return None
    # With a mask, torch's attention needs a copy of the cache for each head that shares it.
    would_copy = mask is not None and query.shape[1] != key.shape[1]
    if would_copy or has_decoding_kernel(query.device.type):
        return decode_attention(query, key, value, mask, scale)
    return None


def _covers(tensor: Any, tokens: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    return type(tensor) is Tensor and tensor.shape[3:] == (tokens,) and tensor.dtype in dtypes
