"""Splits peft's LoRA layers as the layers under them are split. It does not import peft.

Beside a column, B is a column too and A stays whole; beside a row, A is a row and B stays whole. So
only values of the adapter's rank cross between ranks.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from opdeck._utils.tensors import is_dtensor
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.planning.modules import set_size
from opdeck.parallel.shards.local import Use, set_use, uses_of
from opdeck.parallel.shards.spec import CUTS, length, shard_specs_of, take_shard
from opdeck.parallel.shards.state_dict import quantized_dim

from . import linear


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_layer") and "base_layer" in module._modules


@contextlib.contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Each adapter gives its place to the layer under it, for planning."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and is_adapter(child) and not is_adapter(parent)
    ]
    for parent, name, adapter in places:
        parent._modules[name] = adapter.get_base_layer()  # type: ignore[operator]
    try:
        yield
    finally:
        for parent, name, adapter in places:
            parent._modules[name] = adapter


def split_adapters(model: nn.Module, team: TensorParallelGroup) -> None:
    """Those that are still whole. It checks them all before it changes one."""
    adapters: dict[str, Any] = {p: m for p, m in model.named_modules() if is_adapter(m)}
    for path, adapter in adapters.items():
        if shard_specs_of(adapter.get_base_layer()) and (reason := _obstacle(adapter)):
            raise ValueError(f"a split model cannot take {reason}, as on {path}")
    for adapter in adapters.values():
        _sum_like_the_base(adapter)
        hook = linear.layer_hook(adapter.get_base_layer())
        for name in adapter.lora_A if hook is not None else ():
            _split(adapter, name, hook, team)


def unmerge_disabled(adapters: Iterable[Any]) -> None:
    """peft leaves this to each adapter's `forward`, where a sharded weight cannot be changed."""
    for adapter in adapters:
        if adapter is not None and adapter.merged_adapters and adapter.disable_adapters:
            adapter.unmerge()


def whole_features(layer: nn.Module, inputs: int, outputs: int) -> tuple[int, int]:
    """The sizes of a layer's adapter, from those that the layer's slice has."""
    if (hook := linear.layer_hook(layer)) is None or "weight" not in shard_specs_of(layer):
        return inputs, outputs
    size = shard_specs_of(layer)["weight"].size
    return (size, outputs) if isinstance(hook, linear.Row | linear.Lookup) else (inputs, size)


def own_part_of(change: Any, layer: nn.Module) -> Any:
    """What this rank adds to its quantized slice, of a change to the whole weight."""
    change = change.full_tensor() if is_dtensor(change) else change
    if (cut := shard_specs_of(layer).get("weight")) is None:
        return change
    return take_shard(
        change, quantized_dim(layer, cut), cut.held[linear.layer_hook(layer).team.rank]
    )


def _obstacle(adapter: Any) -> str | None:
    kind, base = type(adapter), adapter.get_base_layer()
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "Embedding"):
        return f"peft's {kind.__module__.removeprefix('peft.tuners.')}.{kind.__name__}, only LoRA"
    if linear.layer_hook(base) is None:
        return "an adapter on a table by head"
    if variants := getattr(adapter, "lora_variant", None):
        return f"LoRA with {type(next(iter(variants.values()))).__name__}"
    if any(getattr(adapter, "lora_bias", {}).values()):
        return "LoRA with lora_bias"
    return None


def _sum_like_the_base(adapter: Any) -> None:
    """One on a norm or a layer whose gradient the ranks sum finds only a part of its own too."""
    uses = [use for use in uses_of(adapter.get_base_layer()).values() if not use.ranges]
    for module in adapter.modules() if uses else ():
        for name in module._parameters:
            set_use(module, name, Use(during=uses[0].during))


def _split(adapter: Any, name: str, hook: Any, team: TensorParallelGroup) -> None:
    is_row = isinstance(hook, linear.Row)
    sliced = (adapter.lora_A if is_row else adapter.lora_B)[name]
    if shard_specs_of(sliced):
        return
    cut = shard_specs_of(adapter.get_base_layer())["weight"]._replace(dim=int(is_row))
    if not isinstance(hook, linear.GatheredColumn | linear.SplitRow):
        cut = cut._replace(held=cut.wanted)
    for key, whole in list(sliced.named_parameters()):
        values = take_shard(whole.detach(), cut.dim, cut.held[team.rank])
        sliced._parameters[key] = nn.Parameter(values, whole.requires_grad)
        vars(sliced)[CUTS] = {**shard_specs_of(sliced), key: cut}
    set_size(sliced, cut.dim, length(cut.held[team.rank]))
    hook.twin().attach(sliced)
    is_own = is_row and not isinstance(hook, linear.SplitRow)
    linear.OnStream(team, is_own=is_own).attach(adapter.lora_dropout[name])
    for key in adapter.lora_B[name]._parameters if is_row else ():
        set_use(adapter.lora_B[name], key, Use(during="scatters"))
