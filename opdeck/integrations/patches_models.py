"""The patches for transformers' models and files."""

from opdeck._utils.patching import Need, Patch

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_METHODS = "opdeck.integrations.transformers.methods"

PATCHES = [
    # No hook makes a save atomic, or serves a submodule or a weight that was placed by hand.
    Patch(
        feature="save_pretrained",
        needs=(Need.QUANTIZED_WEIGHT, Need.LOADED_MODEL, Need.TENSOR_PARALLEL_MODEL),
        target=f"{_MODEL}.save_pretrained",
        replacement=f"{_METHODS}:save_pretrained",
        tested_with="5.17 and 5.27",
    ),
    # It would write the old rows into a quantized weight, or take a shard for the whole.
    Patch(
        feature="resize_token_embeddings",
        needs=(Need.QUANTIZED_WEIGHT, Need.TENSOR_PARALLEL_MODEL),
        target=f"{_MODEL}.resize_token_embeddings",
        replacement=f"{_METHODS}:resize_token_embeddings",
        tested_with="5.17 and 5.27",
    ),
    # `from_pretrained` looks for hub kernels unasked, and fails on a device that the hub lacks.
    Patch(
        feature="from_pretrained on an added device",
        needs=(Need.ADDED_DEVICE,),
        target=f"{_MODEL}.set_use_kernels",
        replacement=f"{_METHODS}:set_use_kernels",
        tested_with="5.27",
    ),
]
