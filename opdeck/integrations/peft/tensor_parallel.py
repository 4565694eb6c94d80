"""LoRA on a tensor-parallel model: peft makes whole adapters, which are sharded like their layer.

Beside a column-parallel layer, B is column-parallel and A is replicated. Beside a row-parallel
layer, A is row-parallel and B is replicated. So only activations as wide as LoRA's rank are
communicated.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from torch import Tensor, nn

from opdeck._utils.patching import Feature, require_feature
from opdeck._utils.tensors import is_dtensor
from opdeck.inject.rollback import all_or_nothing
from opdeck.parallel.extension import TensorParallelExtension
from opdeck.parallel.layers.base import ParallelLayer, StandaloneLayer
from opdeck.parallel.layers.dropout import ParallelDropout
from opdeck.parallel.layers.embedding import VocabParallelEmbedding
from opdeck.parallel.layers.linear import RowParallelLinear
from opdeck.parallel.planning.modules import set_size
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.runtime.placement import adding_parameters
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.spec import length, take_shard
from opdeck.parallel.shards.state import (
    STATE,
    group_of,
    layer_of,
    partial_uses_of,
    quantized_dim,
    set_partial_use,
    set_shard_spec,
    shard_specs_of,
)

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTuner


_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")  # the others read the whole weight


def init_lora_layer(
    original: Callable[..., None], adapter: "LoraLayer", *args: Any, **kwargs: Any
) -> None:
    """Give the adapter the sizes of the whole layer, where peft has read those of a shard."""
    original(adapter, *args, **kwargs)
    base = adapter.get_base_layer()
    if (layer := layer_of(base)) is not None and (spec := shard_specs_of(base).get("weight")):
        if isinstance(layer, RowParallelLinear | VocabParallelEmbedding):
            adapter.in_features = spec.size
        else:
            adapter.out_features = spec.size


def inject_adapter(
    original: Callable[..., None],
    tuner: "BaseTuner",
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    if (group := group_of(model)) is None:
        return original(tuner, model, adapter_name, *args, **kwargs)
    require_feature(Feature.LORA_ON_SHARDS)
    config = tuner.peft_config[adapter_name]
    if (initialization := getattr(config, "init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        raise ValueError(
            f"a tensor-parallel model cannot take LoRA with init_lora_weights={initialization!r}"
        )
    if getattr(config, "use_dora", False):
        raise ValueError("a tensor-parallel model cannot take LoRA with use_dora=True")
    with all_or_nothing(model), adding_parameters(model, group):
        return original(tuner, model, adapter_name, *args, **kwargs)


def own_part_of(change: Tensor, layer: nn.Module) -> Tensor:
    """This rank's shard of a change to the whole weight."""
    change = change.full_tensor() if is_dtensor(change) else change
    if (state := STATE.get(layer)) is None or (spec := state.specs.get("weight")) is None:
        return change
    return take_shard(change, quantized_dim(layer, spec), spec.held[state.group.rank])


class _Extension(TensorParallelExtension):
    def base_model(self, model: nn.Module) -> nn.Module:
        is_wrapper = hasattr(type(model), "get_base_model")
        return cast("PeftModel", model).get_base_model() if is_wrapper else model

    @contextlib.contextmanager
    def without_adapters(self, model: nn.Module) -> Iterator[None]:
        places: list[tuple[nn.Module, str, LoraLayer]] = [
            (parent, name, child)
            for parent in model.modules()
            for name, child in parent._modules.items()
            if child is not None and _is_adapter(child) and not _is_adapter(parent)
        ]
        for parent, name, adapter in places:
            parent._modules[name] = adapter.get_base_layer()
        try:
            yield
        finally:
            for parent, name, adapter in places:
                parent._modules[name] = adapter

    def shard_adapters(self, model: nn.Module, group: TensorParallelGroup) -> None:
        adapters = {path: module for path, module in model.named_modules() if _is_adapter(module)}
        for path, adapter in adapters.items():
            if shard_specs_of(adapter.get_base_layer()) and (reason := _obstacle(adapter)):
                raise ValueError(f"a tensor-parallel model cannot take {reason}, as on {path}")
        for adapter in adapters.values():
            _sum_like_the_base(adapter, group)
            if isinstance(layer := layer_of(adapter.get_base_layer()), ParallelLayer):
                for name in adapter.lora_A:
                    _shard(adapter, name, layer)

    def before_each_call(self, model: nn.Module) -> Callable[[], None] | None:
        adapters = [module for module in model.modules() if _is_adapter(module)]
        # An adapter that bypassed the patched `inject_adapter` has not been sharded.
        if any(STATE.get(a) is None and STATE.get(a.get_base_layer()) for a in adapters):
            require_feature(Feature.LORA_ON_SHARDS)
        if not adapters:
            return None
        return functools.partial(_unmerge_disabled, list(map(weakref.ref, adapters)))


def _is_adapter(module: nn.Module) -> "TypeGuard[LoraLayer]":
    """Whether it is any tuner's layer. `_obstacle` refuses all but LoRA's on sharded layers."""
    return hasattr(type(module), "get_base_layer") and "base_layer" in module._modules


def _unmerge_disabled(adapters: "list[weakref.ref[LoraLayer]]") -> None:
    """Unmerge disabled adapters before the call, since their `forward` cannot change a shard."""
    for reference in adapters:
        adapter = reference()
        if adapter is not None and adapter.merged_adapters and adapter.disable_adapters:
            adapter.unmerge()


def _obstacle(adapter: "LoraLayer") -> str | None:
    kind = type(adapter)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "Embedding"):
        return f"peft's {kind.__module__.removeprefix('peft.tuners.')}.{kind.__name__}, only LoRA"
    if layer_of(adapter.get_base_layer()) is None:
        return "an adapter on a per-head parameter"
    if variants := getattr(adapter, "lora_variant", None):
        return f"LoRA with {type(next(iter(variants.values()))).__name__}"
    if any(getattr(adapter, "lora_bias", {}).values()):
        return "LoRA with lora_bias"
    return None


def _sum_like_the_base(adapter: "LoraLayer", group: TensorParallelGroup) -> None:
    """If the base layer's gradient is summed over the ranks, sum the adapter's too."""
    uses = partial_uses_of(adapter.get_base_layer()).values()
    if (use := next((use for use in uses if not use.ranges), None)) is None:
        return
    for module in cast(nn.Module, adapter).modules():
        for name in module._parameters:
            set_partial_use(module, name, PartialUse(during=use.during), group)


def _shard(adapter: "LoraLayer", name: str, layer: ParallelLayer) -> None:
    group, is_row = layer.group, isinstance(layer, RowParallelLinear)
    factor = (adapter.lora_A if is_row else adapter.lora_B)[name]
    if shard_specs_of(factor):
        return
    spec = replace(shard_specs_of(adapter.get_base_layer())["weight"], dim=int(is_row))
    if not isinstance(layer, StandaloneLayer):
        spec = replace(spec, held=spec.wanted)
    for key, whole in list(factor.named_parameters()):
        values = take_shard(whole.detach(), spec.dim, spec.held[group.rank])
        factor._parameters[key] = nn.Parameter(values, whole.requires_grad)
        set_shard_spec(factor, key, spec, group)
    set_size(factor, spec.dim, length(spec.held[group.rank]))
    copy.copy(layer).attach(factor)
    input_is_parallel = is_row and not isinstance(layer, StandaloneLayer)
    ParallelDropout(group, input_is_parallel).attach(adapter.lora_dropout[name])
    if is_row:
        for key in adapter.lora_B[name]._parameters:
            set_partial_use(adapter.lora_B[name], key, PartialUse(during="scatters"), group)


extension = _Extension()
