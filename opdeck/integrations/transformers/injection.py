"""Follows `inject_model` and `dequantize_model`."""

import contextlib
from collections.abc import Callable, Mapping

from torch import nn

from opdeck._utils.methods import has_own_forward
from opdeck.inject.libraries import LibraryInjection

from .attachment import attach, detach


class _Injection(LibraryInjection):
    def while_injecting(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Injection's experiments pass over any module that has a forward of its own."""
        modules = [module for module in model.modules() if has_own_forward(module)]
        if not any(hasattr(module, "kernel_layer_name") for module in modules):
            return contextlib.nullcontext()
        from .kernel_hooks.layers import without_our_forwards

        return without_our_forwards(modules)

    def methods_on_kernels(self, kind: type[nn.Module]) -> Mapping[str, Callable[..., object]]:
        from .dense_mixtures import on_chosen_experts
        from .kernel_hooks.hybrids.methods import methods_on_kernels

        return {**methods_on_kernels(kind), **on_chosen_experts(kind)}

    def after_injection(self, model: nn.Module) -> None:
        attach(model)

    def after_dequantizing(self, model: nn.Module) -> None:
        detach(model)


extension = _Injection()
