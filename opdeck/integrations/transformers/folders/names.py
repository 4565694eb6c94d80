"""How a checkpoint's names stand to its model's."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightTransform


def without_prefix(model: "PreTrainedModel", name: str) -> str:
    """The same in the bare model and in one with any head, either of which may open a folder."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def conversions_of(model: "PreTrainedModel") -> "list[WeightTransform]":
    """From a checkpoint's names and shapes to the model's, as `save_pretrained` reverts them."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return used
    known = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if type(each).__name__ != "PrefixChange"]
