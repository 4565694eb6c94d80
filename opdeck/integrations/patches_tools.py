"""The patches for the simulated device, and for DeepSpeed after `install()`."""

from opdeck._utils.patching import Need, Patch

_SIM, _TORCH = "opdeck.backends.sim", "2.13"
_BRIDGE, _DEEPSPEED = "opdeck.integrations.deepspeed", "0.18.2 and 0.20.3"

PATCHES: list[Patch] = [
    Patch(
        "copying and loading the simulated device's tensors",
        (Need.SIMULATED_DEVICE,),
        "torch:UntypedStorage.__new__",
        f"{_SIM}.transfers:new_storage",
        _TORCH,
    ),
    *(
        Patch(
            "torch.accelerator on the simulated device",
            (Need.SIMULATED_DEVICE,),
            f"torch.accelerator:{function}",
            f"{_SIM}.registration:serve_accelerator_function",
            _TORCH,
            installs_itself=True,
        )
        for function in (
            "current_device_index",
            "device_count",
            "empty_cache",
            "max_memory_allocated",
            "memory_allocated",
            "memory_reserved",
            "reset_peak_memory_stats",
            "set_device_index",
            "synchronize",
        )
    ),
    # This table of builders, each module's copy of a builder, and the ops that those have loaded.
    Patch(
        "DeepSpeed's op builders",
        (Need.DEEPSPEED_BRIDGE,),
        "deepspeed.ops.op_builder.all_ops:ALL_OPS",
        f"{_BRIDGE}.rebinding:patch_builders",
        _DEEPSPEED,
        installs_itself=True,
    ),
    Patch(
        "ZeRO on opdeck's optimizers",
        (Need.DEEPSPEED_BRIDGE,),
        "deepspeed.runtime.zero.utils:ZERO_SUPPORTED_OPTIMIZERS",
        f"{_BRIDGE}.runtime:add_supported_optimizers",
        _DEEPSPEED,
        installs_itself=True,
    ),
    *(
        Patch(
            "DeepSpeed's memory log",
            (Need.DEEPSPEED_BRIDGE,),
            f"deepspeed.runtime.utils:{figure}",
            f"{_BRIDGE}.runtime:rebind_memory_figure",
            _DEEPSPEED,
            installs_itself=True,
        )
        for figure in ("torch_memory_reserved", "torch_max_memory_reserved")
    ),
    Patch(
        "ZeRO++",
        (Need.DEEPSPEED_BRIDGE,),
        "deepspeed.runtime.zero.partition_parameters:_dist_allgather_fn",
        f"{_BRIDGE}.runtime:flat_all_gather",
        _DEEPSPEED,
    ),
    Patch(
        "DeepSpeed's inference_all_reduce",
        (Need.DEEPSPEED_BRIDGE,),
        "deepspeed.comm.torch:TorchBackend.inference_all_reduce",
        f"{_BRIDGE}.runtime:all_reduce_in_group",
        _DEEPSPEED,
    ),
    *(
        Patch(
            "DeepSpeed's kernel injection",
            (Need.DEEPSPEED_BRIDGE,),
            target,
            f"{_BRIDGE}.inference.injection:{replacement}",
            _DEEPSPEED,
        )
        for target, replacement in (
            ("deepspeed.module_inject.replace_module:replace_module", "replace_layers"),
            ("deepspeed.module_inject.replace_module:policy_to_ds_container", "make_container"),
            ("deepspeed.runtime.hybrid_engine:policy_to_ds_container", "make_container"),
        )
    ),
]
