"""Says which fast path each of transformers' modules gets.

It is imported with any release of transformers, and for models of other libraries too. So what
imports transformers' own modules waits until a model needs it.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from opdeck._utils.methods import has_own_method, set_method
from opdeck._utils.patching import Feature, MovedTargetError, Need, install_patches, require_feature
from opdeck.graphs.guards.trace import trust
from opdeck.inject.families.registry import family_of, is_model_class
from opdeck.inject.methods import FastPath, FreeGraphs, PassThrough, is_of_original
from opdeck.inject.norms import SwappedRMSNorm, swap_rms_norms
from opdeck.inject.obstacles import Library

from .fusion.decoder_blocks import decoder_block_for
from .fusion.encoder_layer import FusedEncoderLayer
from .fusion.encoders import Classify, Encode
from .fusion.fused_block import FusedBlock
from .fusion.verification import Verdicts
from .release import is_too_old

_CLASSIFIERS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")

trust("transformers", "kernels", helpers=["huggingface_hub"])


class _FastPaths:
    def add(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if is_model_class(type(module))]
        swap_rms_norms(modules)
        if not modules or is_too_old():
            return
        from .fusion.attention import swap_attention

        verdicts = Verdicts()
        tried = []  # so that a block which fails is not tried again in each layer
        for module in modules:
            for name in ("forward", "generate"):
                kind = _method_for(type(module), name)
                if kind is None or has_own_method(module, name):
                    continue
                if issubclass(kind, FusedBlock):
                    method: FastPath = kind(module, _library(), verdicts)
                else:
                    method = kind(module, _library())
                tried.append(method)
                if method.applies():
                    method.install()
                    _install_patches(method)
        for module in modules:
            swap_attention(module)

    def rebuild(self, role: str, *arguments: Any) -> object:
        if role == "norm":
            return SwappedRMSNorm.__new__(SwappedRMSNorm)
        if role == "config":
            return _attention_config(*arguments)
        return _rebuild_method(role, *arguments)


extension = _FastPaths()


def _method_for(kind: type[nn.Module], name: str) -> type[FastPath] | None:
    """It goes by the class alone, since an unpickled module gets its attributes later."""
    if name == FreeGraphs.name:
        return FreeGraphs
    family = family_of(kind)
    if name == "generate":
        if family and family.decoding and hasattr(kind, "prepare_inputs_for_generation"):
            from .generation.generate import Generate

            return Generate
        return None
    if family is None or family.encoder_layer is None:
        return decoder_block_for(kind)
    if kind.__name__.endswith("Layer"):
        return FusedEncoderLayer
    if kind.__name__.endswith("Model"):
        return Encode
    return Classify if kind.__name__.endswith(_CLASSIFIERS) else None


def _rebuild_method(name: str, module: nn.Module) -> FastPath:
    kind = None if is_too_old() else _method_for(type(module), name)
    if kind is None:
        return PassThrough(module, Library("transformers", _only_captures, ()), name)
    method = kind(module, _library())
    _install_patches(method)
    return method


def _attention_config(config: object, replaced: str) -> object:
    if is_too_old():
        return config
    from .fusion.attention import AttentionConfig

    return AttentionConfig(config, replaced)


@cache
def _library() -> Library:
    from .generation.kv_cache import PLAIN_CACHES

    return Library("transformers", _only_captures, PLAIN_CACHES)


def _only_captures(hook: object) -> bool:
    """transformers' own hooks stay once they are set, but act only if asked for their outputs."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def _install_patches(method: FastPath) -> None:
    install_patches(Need.FAST_PATH)
    if isinstance(method, Encode):
        install_patches(Need.QUANTIZED_ENCODER)
        try:
            require_feature(Feature.SKIPPING_PADDING)
        except MovedTargetError as error:  # the results stay right, so the model goes on
            warnings.warn(str(error), stacklevel=1)


def set_state(stock: Callable[..., None], model: nn.Module, state: dict[str, object]) -> None:
    """`copy.copy` hands the copy its original's very methods, which would run the original."""
    stock(model, state)
    for name in ("forward", "generate", FreeGraphs.name):
        if is_of_original(model, name):
            set_method(_rebuild_method(name, model))
