"""Chooses among the adapters of peft's model, for code that calls the model inside it."""

import sys
from typing import Any

from torch import nn


class AdapterSwitch:
    """Switches the active adapter of a `PeftModel`, whose base model is `model`.

    Any other module is accepted too, and has no adapters.
    """

    def __init__(self, outer: nn.Module) -> None:
        peft = sys.modules.get("peft")
        self._outer: Any = outer if peft and isinstance(outer, peft.PeftModel) else None
        self.model: Any = outer if self._outer is None else self._outer.get_base_model()
        configs = {} if self._outer is None else self._outer.peft_config
        for name, config in configs.items():
            is_outside = config.is_prompt_learning or config.peft_type in ("XLORA", "POLY")
            if is_outside or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    f"the adapter {name!r} cannot be batched: it needs peft's own generate"
                )
        self.names: tuple[str, ...] = tuple(configs)
        self._active: object = object()  # not known yet

    def activate(self, name: str | None) -> None:
        """Activate the named adapter, or with None the base model alone."""
        if self._outer is None or name == self._active:
            return
        tuner = self._outer.base_model
        if name is None:
            tuner.disable_adapter_layers()
        else:
            if not isinstance(self._active, str):
                tuner.enable_adapter_layers()
            self._outer.set_adapter(name)
        self._active = name
