"""What the planner of tensor parallelism needs to know of transformers' models."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import nn

from opdeck.inject.families.registry import builtin_policy
from opdeck.nn.layers import is_transposed_linear
from opdeck.parallel import Policy
from opdeck.parallel.planning.library import Declaration, ModelLibrary

from .candidates import candidate_policies
from .tp_plan import declarations

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# `ExpertsInterface` sets these, and with them says what the module computes.
_EXPERTS_SETTINGS = ("has_gate", "has_bias", "is_transposed", "num_experts")
_UNUSUAL_EXPERTS = ("has_post_expert_norm", "_is_expert_parallel")


class _Transformers(ModelLibrary):
    def is_linear(self, module: nn.Module) -> bool:
        is_falcons = type(module).__name__ == "FalconLinear" and self.is_own_class(type(module))
        return is_falcons or is_transposed_linear(module)

    def is_embedding(self, module: nn.Module) -> bool:
        return type(module).__name__.endswith("ScaledWordEmbedding")

    def is_experts(self, module: nn.Module) -> bool:
        return (
            all(hasattr(module, name) for name in _EXPERTS_SETTINGS)
            and hasattr(type(module).forward, "__wrapped__")
            and not any(getattr(module, name, False) for name in _UNUSUAL_EXPERTS)
            and next(module.buffers(), None) is None
            and all(
                type(p) is nn.Parameter and "." not in name and len(p) == module.num_experts
                for name, p in module.named_parameters()
            )
        )

    def size_attributes(self, layer: nn.Module) -> Sequence[str] | None:
        if hasattr(layer, "has_gate"):
            return ("num_experts",)
        return ("nx", "nf") if is_transposed_linear(layer) else None

    def is_own_class(self, kind: type) -> bool:
        return kind.__module__.startswith("transformers.")

    def built_in_policy(self, kind: type, module: nn.Module) -> Policy | None:
        return builtin_policy(kind, module)

    def declarations(self, model: nn.Module) -> Mapping[nn.Module, Declaration]:
        return declarations(model)

    def blocks(self, model: nn.Module) -> Sequence[nn.Module] | None:
        if not any(hasattr(module, "main_input_name") for module in model.modules()):
            return None
        stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        return [block for stack in stacks for block in stack if block is not None]

    def candidate_policies(
        self, module: nn.Module, row: str, columns: Sequence[str], parameters: Sequence[str]
    ) -> Iterable[Policy]:
        return candidate_policies(module, row, columns, parameters)

    def make_portable(self, meta_copy: nn.Module) -> None:
        """Falls back to eager attention where the configured implementation needs a GPU."""
        configs: dict[int, PreTrainedConfig] = {}
        for part in meta_copy.modules():
            config = vars(part).get("config")  # its own, not that of a module which it wraps
            if config is None:
                continue
            if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
                part.config = own = configs.setdefault(id(config), copy.copy(config))
                own._attn_implementation_internal = "eager"


extension = _Transformers()
