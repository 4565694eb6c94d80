"""The patches for tensor-parallel models themselves."""

from opdeck._utils.patching import Need, Patch

PATCHES = [
    # peft sizes an adapter by its layer's attributes, and has no hook around adding one.
    *(
        Patch(
            "LoRA on a tensor-parallel model",
            (Need.TENSOR_PARALLEL_MODEL,),
            f"peft.tuners.{target}",
            f"opdeck.integrations.peft.tensor_parallel:{replacement}",
            "0.22.0",
        )
        for target, replacement in {
            "lora.layer:LoraLayer.__init__": "init_lora_layer",
            "tuners_utils:BaseTuner.inject_adapter": "inject_adapter",
        }.items()
    ),
    # Those pickles' hooks do not know their modules, and nothing else runs once one is filled.
    Patch(
        "Opening an earlier release's pickle of a tensor-parallel model",
        (Need.EARLIER_PICKLE,),
        "torch.nn:Module.__setstate__",
        "opdeck._migrations.pickles.parallel:fill_module",
        "2.13",
    ),
]
