"""transformers' layers whose weights do not go through `F.linear`: `Conv1D`, and experts."""

from torch import nn

from opdeck.nn.libraries import ForeignLayer, LibraryLayers

from .experts import QuantizedExperts

_CONV1D = ForeignLayer(("weight",), is_transposed=True)
# `ExpertsInterface` sets these, and with them says what the module computes.
_EXPERTS_SETTINGS = {"has_gate", "has_bias", "is_transposed"}
_UNUSUAL_EXPERTS = ("has_post_expert_norm", "_is_expert_parallel")


class _Layers(LibraryLayers):
    def describe(self, module: nn.Module) -> ForeignLayer | None:
        kind = type(module)
        if not kind.__module__.startswith("transformers."):
            return None
        if kind.__name__ == "Conv1D":
            return _CONV1D
        if _is_plain_experts(module):
            up = "gate_up_proj" if module.has_gate else "up_proj"
            return ForeignLayer((up, "down_proj"), bool(module.is_transposed), QuantizedExperts)
        return None


def _is_plain_experts(module: nn.Module) -> bool:
    return (
        all(hasattr(module, name) for name in _EXPERTS_SETTINGS)
        and hasattr(type(module).forward, "__wrapped__")
        and not any(getattr(module, name, False) for name in _UNUSUAL_EXPERTS)
    )


extension = _Layers()
