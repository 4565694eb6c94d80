"""LoRA on a split model: peft makes whole adapters, and opdeck splits them."""

from typing import Any

from opdeck.integrations.wrapping import group_of, wrap

_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")  # the others read the whole weight


def install() -> None:
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTuner

    wrap(LoraLayer, __init__=_with_whole_features)
    wrap(BaseTuner, inject_adapter=_inject_adapter)


def _with_whole_features(stock: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    from opdeck.parallel.layers.adapters import whole_features

    stock(layer, *args, **kwargs)
    sizes = whole_features(layer.get_base_layer(), layer.in_features, layer.out_features)
    layer.in_features, layer.out_features = sizes


def _inject_adapter(
    stock: Any, tuner: Any, model: Any, adapter_name: str, *a: Any, **k: Any
) -> Any:
    if group_of(model) is None:
        return stock(tuner, model, adapter_name, *a, **k)
    from opdeck.inject.rollback import all_or_nothing
    from opdeck.parallel.shards.placement import adding_parameters

    config = tuner.peft_config[adapter_name]
    if (start := getattr(config, "init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ValueError(f"a split model cannot take LoRA with init_lora_weights={start!r}")
    if getattr(config, "use_dora", False):
        raise ValueError("a split model cannot take LoRA with use_dora=True")
    with all_or_nothing(model), adding_parameters(model):
        return stock(tuner, model, adapter_name, *a, **k)


def own_part_of(change: Any, layer: Any) -> Any:
    from opdeck.parallel.layers import adapters

    return adapters.own_part_of(change, layer)
