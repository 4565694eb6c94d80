"""What `inject_model` and `dequantize_model` must know of transformers' models."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from opdeck._utils.objects.methods import has_own_forward
from opdeck.inject.libraries import LibraryInjection

from .attachment import attach, detach, pretrained_models


class _Injection(LibraryInjection):
    def while_injecting(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Remove the kernel hooks' forwards, since injection skips a module that has one."""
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
        from .experts.dense_moe import on_chosen_experts
        from .kernel_hooks.hybrids.methods import methods_on_kernels

        return {**methods_on_kernels(kind), **on_chosen_experts(kind)}

    def after_injection(self, model: nn.Module) -> None:
        attach(model)

    def after_dequantizing(self, model: nn.Module) -> None:
        detach(model)


def _is_encoder(model: nn.Module) -> bool:
    """Judge by the modules' `is_causal`. If none has it, a model that takes no cache is one."""
    parts = pretrained_models(model)
    if any(part.can_generate() for part in parts):
        return False
    if flags := [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]:
        return not any(flags)
    return not any("use_cache" in inspect.signature(type(p).forward).parameters for p in parts)


extension = _Injection()
