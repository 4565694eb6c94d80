"""Gives each layer that DeepSpeed injects its model's settings, and a KV cache of its own.

DeepSpeed passes neither to its kernels, and its policies cannot be extended, so two of its
functions are wrapped. This module imports DeepSpeed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP
from torch import Tensor, nn

from opdeck.accelerator import get_accelerator

from . import gemm, kv_cache, model_settings, pointwise
from .kv_cache import LayerCache
from .model_settings import Activation

if TYPE_CHECKING:
    from deepspeed.model_implementations import DeepSpeedTransformerInference as Layer
    from deepspeed.module_inject.containers.base import BaseTransformerContainer as Container

_PAST = ("layer_past", "past_key_value", "past_key_values")


class _Forward:
    """An injected layer's `forward`, which owns its cache."""

    def __init__(self, layer: Layer, index: int, original: nn.Module) -> None:
        self.layer, self.index, self.cache = layer, index, LayerCache()
        self.is_from_transformers = _is_from_transformers(original)
        # Those after `self` and the hidden states.
        self.parameter_names = list(inspect.signature(type(original).forward).parameters)[2:]

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if self.is_from_transformers:
            # DeepSpeed's parameters are in another order, in which DistilBERT's mask is lost.
            kwargs |= zip(self.parameter_names, args[1:], strict=False)
            args = args[:1]
            _refuse_ignored_arguments(kwargs)
            if (mask := kwargs.get("attn_mask")) is not None and mask.dim() == 2:
                kwargs["attn_mask"] = mask != 0  # DeepSpeed would add a float mask to the scores
        cache = self._cache_for(kwargs)
        if cache.tokens and not self.index and get_accelerator().is_current_stream_capturing():
            raise RuntimeError("a graph cannot hold a decoding step: each prompt has a new cache")
        self.cache = cache
        with kv_cache.serving(cache, self.index):
            return type(self.layer).forward(self.layer, *args, **kwargs)

    def _cache_for(self, kwargs: Mapping[str, object]) -> LayerCache:
        pasts = [kwargs[name] for name in _PAST if name in kwargs]
        if not (pasts and self.is_from_transformers):
            self.cache.is_given = False
            return self.cache
        if not isinstance(past := pasts[0], tuple | list | None):
            raise TypeError(
                f"DeepSpeed's injected layers cannot fill a {type(past).__name__}: use "
                "transformers 4.35 or older, or opdeck.inject_model"
            )
        self.layer.layer_past = None  # DeepSpeed would take the last call's for a missing one
        # BLOOM's attention joins the past by itself.
        return LayerCache.after(None if self.layer.config.bigscience_bloom else past)

    def reset(self) -> None:
        self.cache, self.layer.layer_past = LayerCache(), None


def _is_from_transformers(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("transformers")


def _refuse_ignored_arguments(arguments: Mapping[str, object]) -> None:
    for name in ("head_mask", "layer_head_mask", "output_attentions"):
        if (value := arguments.get(name)) is not None and value is not False:
            raise ValueError(
                f"DeepSpeed's injected layer would ignore {name}: pass "
                "replace_with_kernel_inject=False, or use opdeck.inject_model"
            )


def make_container(original: Callable[..., Container | None], **arguments: Any) -> Container | None:
    """Wraps the factory of containers, each of which converts one layer of the model."""
    container = original(**arguments)
    if container is not None:
        is_causal = container.triangular_masking or container.bigscience_bloom
        model_settings.refuse_unsupported(container.model_config, container.child, is_causal)
        container.create_module = partial(_create_layer, container, container.create_module)
    return container


def _create_layer(
    container: Container, create: Callable[..., Layer], *args: Any, **kwargs: Any
) -> Layer:
    # Most policies assume an MLP four times as wide as the model, and truncate a wider one.
    # Under ZeRO-3 the weight is empty here, and the layer later uses it as it is.
    if _is_from_transformers(container.child) and (size := container._4hh_w.numel()):
        container.ds_model_config.intermediate_size = size // container.hidden_size
    layer = create(*args, **kwargs)
    if isinstance(layer.mlp, DeepSpeedMLP):  # and not its Triton layer, or a mixture of experts
        model_settings.apply_settings(container.model_config, layer.attention, container.layer_id)
        _bind_mlp(layer.mlp, model_settings.activation_of(container.child))
        layer.forward = _Forward(layer, container.layer_id, container.child)
    return layer


def _bind_mlp(mlp: DeepSpeedMLP, activation: Activation | None) -> None:
    op = mlp.mlp_gemm_func
    op.mlp_gemm_func = partial(op.mlp_gemm_func, function=activation)
    mlp.fused_gemm_gelu.fused_gemm_gelu = partial(gemm.fused_gemm_gelu, function=activation)
    mlp.residual_add_func.residual_add_func = pointwise.add_share_of_residual
    if mlp.config.pre_layer_norm:
        mlp.register_forward_pre_hook(_with_own_residual)


def _with_own_residual(mlp: DeepSpeedMLP, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Copies the residual: DeepSpeed adds to it in place, and it may be a returned hidden state."""
    attended, residual, *rest = args
    return attended, residual.clone(), *rest


def replace_layers(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Gives the model a `reset_cache` of its own, since DeepSpeed's resets every model's cache."""
    model = original(*args, **kwargs)
    for module in model.modules():
        if "reset_cache" in vars(module):  # DeepSpeed has set it on the instance
            module.reset_cache = partial(_reset_cache, module)  # type: ignore[assignment]
    return model


def _reset_cache(model: nn.Module) -> None:
    kv_cache.reset_numbered_layers()
    for module in model.modules():
        if isinstance(module.forward, _Forward):
            module.forward.reset()
