"""The patches for quantized weights."""

from opdeck._utils.patching import Need, Patch

MERGING = "Merging an adapter into a quantized weight"
INITIALIZING = "An adapter's initialization that changes a quantized weight"
TRAINED_COPIES = "modules_to_save on a quantized model"

_WEIGHT = (Need.QUANTIZED_WEIGHT,)
_TUNERS = "opdeck.integrations.peft.tuners"
_PEFT = "0.22"

PATCHES = [
    Patch(
        "Moving a compiled model's quantized weights",
        _WEIGHT,
        "torch.utils:swap_tensors",
        "opdeck.quantization.weight:swap_weights",
        tested_with="2.13",
    ),
    # Each tuner has these three methods of its own, which write to the base weight.
    Patch(
        MERGING,
        _WEIGHT,
        "peft.tuners.tuners_utils:BaseTunerLayer.merge",
        f"{_TUNERS}:wrap_in_every_tuner",
        _PEFT,
        installs_itself=True,
    ),
    Patch(
        MERGING,
        _WEIGHT,
        "peft.tuners.tuners_utils:BaseTunerLayer.unmerge",
        f"{_TUNERS}:wrap_in_every_tuner",
        _PEFT,
        installs_itself=True,
    ),
    Patch(
        INITIALIZING,
        _WEIGHT,
        "peft.tuners.lora.layer:LoraLayer.update_layer",
        f"{_TUNERS}:wrap_in_every_tuner",
        _PEFT,
        installs_itself=True,
    ),
    Patch(
        TRAINED_COPIES,
        _WEIGHT,
        "peft.utils.other:ModulesToSaveWrapper.update",
        f"{_TUNERS}:with_float_copy",
        _PEFT,
    ),
    # These two refuse what the rows above could not patch.
    Patch(
        MERGING,
        _WEIGHT,
        "peft.tuners.tuners_utils:BaseTuner._check_merge_allowed",
        f"{_TUNERS}:check_merging",
        _PEFT,
    ),
    Patch(
        TRAINED_COPIES,
        _WEIGHT,
        "peft.tuners.tuners_utils:BaseTuner.inject_adapter",
        f"{_TUNERS}:check_adapter",
        _PEFT,
    ),
]
