"""Follows `inject_model` and `dequantize_model`."""

from torch import nn

from opdeck.inject.libraries import LibraryInjection

from .attachment import attach, detach


class _Injection(LibraryInjection):
    def after_injection(self, model: nn.Module) -> None:
        attach(model)

    def after_dequantizing(self, model: nn.Module) -> None:
        detach(model)


extension = _Injection()
