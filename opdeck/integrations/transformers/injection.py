"""Follows `inject_model` and `dequantize_model`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from opdeck._utils.objects.methods import has_own_forward
from opdeck.inject.libraries import LibraryInjection

from .attachment import attach, detach, pretrained_models


class _Injection(LibraryInjection):
    def while_injecting(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Injection's experiments pass over any module that has a forward of its own."""
        modules = [module for module in model.modules() if has_own_forward(module)]
        if not any(hasattr(module, "kernel_layer_name") for module in modules):
            return contextlib.nullcontext()
        from .kernel_hooks.layers import without_our_forwards

        return without_our_forwards(modules)

    def encoders(self, model: nn.Module) -> Iterator[nn.Module]:
        inner: set[nn.Module] = set()
        for part in pretrained_models(model):
            if part not in inner and _is_encoder(part):
                yield part
            inner.update(part.modules())

    def methods_on_kernels(self, kind: type[nn.Module]) -> Mapping[str, Callable[..., object]]:
        from .dense_mixtures import on_chosen_experts
        from .kernel_hooks.hybrids.methods import methods_on_kernels

        return {**methods_on_kernels(kind), **on_chosen_experts(kind)}

    def after_injection(self, model: nn.Module) -> None:
        attach(model)

    def after_dequantizing(self, model: nn.Module) -> None:
        detach(model)


def _is_encoder(model: nn.Module) -> bool:
    """Attention says whether it is causal. Where it does not, only a decoder takes a cache."""
    parts = pretrained_models(model)
    if any(part.can_generate() for part in parts):
        return False
    if said := [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]:
        return not any(said)
    return not any("use_cache" in inspect.signature(type(p).forward).parameters for p in parts)


extension = _Injection()
