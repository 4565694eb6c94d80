"""Opens a saved adapter on a model, and refuses one that was trained for another."""

import warnings
from collections.abc import Mapping

from torch import nn

from opdeck._utils.imports import require
from opdeck.accelerator.errors import describe
from opdeck.quantization.weight import QuantizedWeight

from .base_weights import initializes_from_weight


def with_adapter(model: nn.Module, source: str, name: str = "default") -> nn.Module:
    """Load an adapter, unmerged. It wraps `model` in a `PeftModel`, unless that is one already."""
    peft = require("peft", "peft")
    try:
        config = peft.PeftConfig.from_pretrained(source)
        config.base_model_name_or_path = None  # or peft warns of a model that has only moved
        if isinstance(model, peft.PeftModel):
            adapted = model
            adapted.add_adapter(name, config)
        else:
            adapted = peft.get_peft_model(model, config, name)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")  # they are errors here
            report = adapted.load_adapter(source, name)
    except Exception as error:  # peft's errors come in any type
        raise ValueError(f"cannot load the adapter {source}: {describe(error)}") from error
    # peft itself would go on with untrained layers, or without some of the trained ones.
    if report.missing_keys:
        raise ValueError(f"{source} is for another model: it lacks {report.missing_keys[0]}")
    if report.unexpected_keys:
        key = report.unexpected_keys[0]
        if key in dict(adapted.named_parameters(remove_duplicate=False)):
            raise ValueError(f"{source} needs the float model, since it replaces {key}")
        raise ValueError(f"{source} is for another model: it has {key}")
    return adapted.eval()


def with_independent_adapters(model: nn.Module, sources: Mapping[str, str]) -> nn.Module:
    """Load adapters by name, and refuse any that changes the base model which they all share."""
    floats = [weight for weight in model.parameters() if not isinstance(weight, QuantizedWeight)]

    def sums() -> list[float]:
        return [float(weight.detach().float().sum()) for weight in floats]

    before = sums() if sources else []
    for name, source in sources.items():
        model = with_adapter(model, source, name)
        config = model.peft_config[name]  # type: ignore[index]
        adds_layers = getattr(config, "layer_replication", None)
        if initializes_from_weight(config) or adds_layers or sums() != before:
            raise ValueError(
                f"the adapter {source} changes the base model itself: merge the two, and serve that"
            )
    return model
