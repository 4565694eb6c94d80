"""Says which fast path each of transformers' modules gets.

It is imported with any release of transformers, and for models of other libraries too. So what
imports transformers' own modules waits until a model needs it.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from opdeck._utils.objects.methods import has_own_method, own_method, set_method
from opdeck._utils.patching import Feature, MovedTargetError, Need, install_patches, require_feature
from opdeck.graphs.guards.trace import trust
from opdeck.inject.activations import KernelActivation
from opdeck.inject.batch_invariant.forward import INVARIANT_BLOCK, BatchInvariantForward
from opdeck.inject.families.registry import family_of, is_model_class
from opdeck.inject.methods import FastPath, FreeGraphs, PassThrough
from opdeck.inject.norms import SwappedRMSNorm, swap_rms_norms
from opdeck.nn.layers import is_quantized

from .batch_invariance import AfterLoading, make_batch_invariant
from .release import is_too_old

_ACTIVATION_MODULES = ("torch.nn.modules.activation", "transformers.activations")
_CLASSIFIERS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_BATCHING = ("generate_batch", "init_continuous_batching")

trust("transformers", "kernels", helpers=["huggingface_hub"])


class _FastPaths:
    def add(self, model: nn.Module) -> None:
        modules = _parts_of_models(model)
        swap_rms_norms([module for module in modules if is_model_class(type(module))])
        if not modules or is_too_old():
            return
        from .fusion.attention import swap_attention

        # In float, products take so much of the time that fusion is not worth another rounding.
        names = ("forward", "generate") if any(map(is_quantized, modules)) else ("generate",)
        for module in modules:
            for name in (*names, *_BATCHING):
                kind = _method_for(type(module), name)
                if kind is None or has_own_method(module, name):
                    continue
                if (method := kind(module)).applies():
                    method.install()
                    _install_patches(method)
        for module in modules:
            swap_attention(module)

    def complete(self, model: nn.Module) -> None:
        make_batch_invariant(model)

    def rebuild(self, role: str, *arguments: Any) -> object:
        if role == "norm":
            return SwappedRMSNorm.__new__(SwappedRMSNorm)
        if role == BatchInvariantForward.ROLE or (role == INVARIANT_BLOCK and is_too_old()):
            return BatchInvariantForward(*arguments)
        if role == AfterLoading.ROLE:
            return AfterLoading()
        if role != "config":
            return _rebuild_method(role, *arguments)
        config = arguments[0]  # earlier pickles also name the implementation that it replaced
        if is_too_old():
            return config
        from .fusion.attention import AttentionConfig

        return AttentionConfig(config)


extension = _FastPaths()


def _parts_of_models(model: nn.Module) -> list[nn.Module]:
    """The modules of transformers' classes, and all within a model, whoever wrote their classes."""
    within: set[nn.Module] = set()
    for module in model.modules():
        bases = (base.__module__ for base in type(module).__mro__)
        if module not in within and any(name.startswith("transformers.") for name in bases):
            within.update(module.modules())
    return [module for module in model.modules() if module in within]


def _method_for(kind: type[nn.Module], name: str) -> Callable[[nn.Module], FastPath] | None:
    """It goes by the class alone, since an unpickled module gets its attributes later."""
    from transformers import GenerationMixin, PreTrainedModel

    from .batching.methods import GenerateBatch, InitBatching
    from .fusion import encoders
    from .fusion.fused_block import BatchInvariantBlock, FusedBlock
    from .generation.generate import Generate

    if name == INVARIANT_BLOCK:
        return BatchInvariantBlock
    if name == FreeGraphs.name:
        return FreeGraphs
    if name in _BATCHING:
        method = GenerateBatch if name == GenerateBatch.name else InitBatching
        return method if hasattr(kind, name) else None
    if name == "generate":
        return Generate if issubclass(kind, GenerationMixin) else None
    if kind.__module__ in _ACTIVATION_MODULES:
        return KernelActivation
    if not issubclass(kind, PreTrainedModel):
        return FusedBlock if is_model_class(kind) else None
    if (family := family_of(kind)) is None or not family.is_encoder:
        return None
    if kind.__name__.endswith("Model"):
        return encoders.Encode
    return encoders.Classify if kind.__name__.endswith(_CLASSIFIERS) else None


def _rebuild_method(name: str, module: nn.Module) -> FastPath:
    kind = None if is_too_old() else _method_for(type(module), name)
    if kind is None:
        return PassThrough(module, name)
    _install_patches(method := kind(module))
    return method


def _install_patches(method: FastPath) -> None:
    from .fusion.encoders import Encode

    install_patches(Need.FAST_PATH)
    if isinstance(method, Encode):
        install_patches(Need.QUANTIZED_ENCODER)
        try:
            require_feature(Feature.SKIPPING_PADDING)
        except MovedTargetError as error:  # the results stay right, so the model goes on
            warnings.warn(str(error), stacklevel=1)


def keep_fast_paths(
    stock: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Wraps `set_use_kernels`. A module that gets no other kernel keeps its fast path."""
    forwards = [own_method(module, "forward") for module in model.modules()]
    try:
        stock(model, *args, **kwargs)
    finally:
        for forward in forwards:
            if isinstance(forward, FastPath) and not has_own_method(forward.module, "forward"):
                set_method(forward)


def set_state(stock: Callable[..., None], model: nn.Module, state: dict[str, object]) -> None:
    """Rebind the fast paths after `copy.copy`, or the copy's methods would run the original."""
    stock(model, state)
    for name, method in list(vars(model).items()):
        if not isinstance(method, FastPath) or method.module is model:
            continue
        if getattr(method.module, "_modules", None) is model._modules:
            set_method(_rebuild_method(name, model))
