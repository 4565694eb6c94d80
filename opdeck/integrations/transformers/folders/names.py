"""Maps between the tensor names of a checkpoint and those of its model."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightTransform


def without_prefix(model: "PreTrainedModel", name: str) -> str:
    """The name without `base_model_prefix`, and so the same whichever head the model has."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def conversions_of(model: "PreTrainedModel") -> "list[WeightTransform]":
    """The conversions from the checkpoint's tensors to the model's, which saving reverts."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return used
    known = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if type(each).__name__ != "PrefixChange"]
