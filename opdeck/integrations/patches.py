"""Every attribute of another library that opdeck replaces, and why no hook will do.

`import opdeck` replaces none. A patch is installed when the first object that needs it is made, and
passes calls on other objects through. If its target has moved in a new release, that feature raises
an error that names it, and everything else keeps working.
"""

from opdeck._utils.patching import Feature, Need, Patch

_WEIGHT, _SHARDED = (Need.QUANTIZED_WEIGHT,), (Need.TENSOR_PARALLEL_MODEL,)
_TABLES, _STEPPING = (Need.TRAINABLE_TABLES,), (Need.SELF_STEPPING_TABLES,)
_SIM, _BRIDGE = (Need.SIMULATED_DEVICE,), (Need.DEEPSPEED_BRIDGE,)


def _rows(
    feature: Feature,
    needs: tuple[Need, ...],
    tested_with: str,
    owner: str,
    home: str,
    *,
    installs_itself: bool = False,
    **replacements: str,
) -> list[Patch]:
    """The patches of one `owner`, which is a module or "module:Class".

    Each further keyword is an attribute of the owner. Its value names the replacement in `home`,
    which is a module of opdeck.
    """
    prefix = f"{owner}." if ":" in owner else f"{owner}:"
    return [
        Patch(feature, needs, prefix + name, f"opdeck.{home}:{ours}", tested_with, installs_itself)
        for name, ours in replacements.items()
    ]


_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_INTEROP = "embeddings.training.interop"
_ACCELERATOR_FUNCTIONS = (
    "current_device_index",
    "current_stream",
    "device_count",
    "device_index",
    "empty_cache",
    "empty_host_cache",
    "get_memory_info",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "set_device_index",
    "set_stream",
    "synchronize",
)

# fmt: off
_TORCH = [
    # `Module.to` moves a tensor subclass with this, which refuses one that a compiled model holds.
    *_rows(Feature.MOVING_WEIGHTS, _WEIGHT, "2.13", "torch.utils",
           "quantization.weight", swap_tensors="swap_weights"),
    # It reads in place, and no hook sees that a weight was stored in another scheme.
    *_rows(Feature.OTHER_SCHEMES, _WEIGHT, "2.13", "torch.distributed.checkpoint.state_dict_loader",
           "nn.distributed_checkpoint", _load_state_dict="load_state_dict"),
    # DDP's reducer takes no DTensor.
    *_rows(Feature.DDP, _SHARDED, "2.13", _DDP,
           "parallel.training.ddp", __init__="init_ddp"),
    # Both FSDPs would mix different shards in silence.
    *_rows(Feature.FSDP, _SHARDED, "2.13",
           "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup",
           "parallel.training.fsdp", __init__="init_parameter_group"),
    *_rows(Feature.FSDP1, _SHARDED, "2.13",
           "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel",
           "parallel.training.fsdp", __init__="init_fsdp1"),
    # DTensor's own setter takes on the new dtype, and keeps the old values.
    *_rows(Feature.ASSIGNING_DATA, _SHARDED, "2.13", "torch.distributed.tensor:DTensor",
           "parallel.training.dtensor_data", data="install_setter", installs_itself=True),
    # torch 2.16 compares meshes by a field that its earlier releases did not pickle.
    *_rows(Feature.EARLIER_MESHES, _SHARDED, "2.13 and 2.16",
           "torch.distributed.device_mesh:DeviceMesh",
           "_migrations.pickles.meshes", __eq__="add_default_field", installs_itself=True),
    # Those pickles' hooks do not know their modules, and nothing else runs once one is filled.
    *_rows(Feature.EARLIER_PICKLES, (Need.EARLIER_PICKLE,), "2.13", "torch.nn:Module",
           "_migrations.pickles.models", __setstate__="fill_module"),
    # An optimizer in such a pickle holds plain shards, which have become DTensors.
    *_rows(Feature.EARLIER_PICKLES, (Need.EARLIER_PICKLE,), "2.13", "torch.optim:Optimizer",
           "_migrations.pickles.models", __setstate__="fill_optimizer"),
    # No hook sees a backward pass's inputs. torch's tracer restores the first name from the second.
    *_rows(Feature.STEPPING_TABLES, _STEPPING, "2.13", "torch.autograd",
           f"{_INTEROP}.engine", _engine_run_backward="wrap_engine_entry", installs_itself=True),
    *_rows(Feature.STEPPING_TABLES, _STEPPING, "2.13", "torch.autograd.graph",
           f"{_INTEROP}.engine", _engine_run_backward="wrap_engine_entry", installs_itself=True),
    # Tables step before a scaler could unscale their gradients, so they must know a scaled loss.
    *_rows(Feature.STEPPING_TABLES, _STEPPING, "2.13", "torch.amp:GradScaler",
           f"{_INTEROP}.loss_scaling", scale="scale"),
    *_rows(Feature.TABLES_WITH_SHARDED_SCALER, _STEPPING, "2.13",
           "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler",
           f"{_INTEROP}.loss_scaling", scale="scale"),
    # No hook sees a new optimizer, or the model that DDP takes.
    *_rows(Feature.STEPPING_TABLES, _STEPPING, "2.13", "torch.optim:Optimizer",
           f"{_INTEROP}.optimizers", add_param_group="add_param_group"),
    *_rows(Feature.STEPPING_TABLES, _STEPPING, "2.13", _DDP,
           f"{_INTEROP}.ddp", __init__="initialize", __setstate__="set_state"),
    # These gather and broadcast only DTensors, which cannot say that one rank has a whole table.
    *_rows(Feature.DISTRIBUTED_TABLE_STATE, _TABLES, "2.13",
           "torch.distributed.checkpoint.state_dict", f"{_INTEROP}.distributed_state",
           _gather_state_dict="gather_state_dict", _load_model_state_dict="load_model_state_dict"),
    # torch's hook for a device that is written in Python reaches neither of these.
    *_rows(Feature.SIM_STORAGE, _SIM, "2.13", "torch:UntypedStorage",
           "backends.sim.transfers", __new__="new_storage"),
    *_rows(Feature.SIM_ACCELERATOR, _SIM, "2.13", "torch.accelerator",
           "backends.sim.registration", installs_itself=True,
           **dict.fromkeys(_ACCELERATOR_FUNCTIONS, "serve_accelerator_function")),
]

_MODEL, _TRAINER = "transformers.modeling_utils:PreTrainedModel", "transformers.trainer:Trainer"
_METHODS, _TRAINING = "integrations.transformers.methods", "integrations.transformers.training"

_TRANSFORMERS = [
    # No hook makes a save atomic, or serves a submodule or a weight that was placed by hand.
    *_rows(Feature.SAVING, (*_WEIGHT, *_SHARDED, Need.LOADED_MODEL), "5.17 and 5.27", _MODEL,
           _METHODS, save_pretrained="save_pretrained"),
    # Loading drops a setting that transformers does not know, if the file has a certain mark.
    *_rows(Feature.SAVING_CACHE_DTYPE, (Need.FAST_PATH,), "5.17 and 5.27",
           "transformers.generation.configuration_utils:GenerationConfig", _METHODS,
           to_dict="generation_settings"),
    # It would write the old rows into a quantized weight, or take a shard for the whole.
    *_rows(Feature.RESIZING, (*_WEIGHT, *_SHARDED), "5.17 and 5.27", _MODEL,
           _METHODS, resize_token_embeddings="resize_token_embeddings"),
    # `from_pretrained` looks for hub kernels unasked, and fails on a device that the hub lacks.
    # It would refuse opdeck's kernels there too.
    *_rows(Feature.LOADING_ON_ADDED_DEVICE, (Need.ADDED_DEVICE,), "5.17 and 5.27", _MODEL,
           _METHODS, set_use_kernels="set_use_kernels"),
    # With the `kernels` package, `train()` deletes the `forward` of each module with a kernel hook.
    *_rows(Feature.KEEPING_FAST_PATHS, (Need.FAST_PATH,), "5.27", _MODEL,
           "integrations.transformers.fast_paths", set_use_kernels="keep_fast_paths"),
    # A shallow copy would keep the original's load-state-dict hook, and its `generate`.
    *_rows(Feature.SHALLOW_COPIES, (*_WEIGHT, Need.LOADED_MODEL, Need.FAST_PATH), "5.17 and 5.27",
           _MODEL, _METHODS, __setstate__="set_state"),
    *_rows(Feature.SHALLOW_COPIES, (Need.FAST_PATH,), "5.17 and 5.27", _MODEL,
           "integrations.transformers.fast_paths", __setstate__="set_state"),
    # Trainer has no callback before it makes its loaders, nor one in which all ranks save.
    *_rows(Feature.TRAINER_ON_SHARDS, _SHARDED, "5.27", _TRAINER, f"{_TRAINING}.tensor_parallel",
           create_accelerator_and_postprocess="create_accelerator", get_tp_size="get_tp_size",
           train="run_loop", evaluate="run_loop", predict="run_loop",
           save_model="save_model", _save_optimizer_and_scheduler="save_optimizer"),
    # Trainer's own check sees only what `from_pretrained` returned, and knows no new head.
    *_rows(Feature.TRAINER_ON_QUANTIZED, _WEIGHT, "5.27", _TRAINER, f"{_TRAINING}.trainable",
           __init__="init_trainer", train="train"),
]

_SENTENCE_TRANSFORMERS = [
    # Only this method knows that the caller wants pooled embeddings.
    *_rows(Feature.SKIPPING_PADDING, (Need.QUANTIZED_ENCODER,), "6.3",
           "sentence_transformers:SentenceTransformer",
           "integrations.sentence_transformers.encoding", encode="encode"),
]

_ACCELERATOR = "accelerate.accelerator:Accelerator"

_ACCELERATE = [
    # Accelerate's own tensor parallelism must be configured before the model exists.
    *_rows(Feature.ACCELERATE, _SHARDED, "1.16", _ACCELERATOR, "integrations.accelerate.preparing",
           prepare="prepare", prepare_model="prepare_model",
           prepare_data_loader="prepare_data_loader", prepare_optimizer="prepare_optimizer",
           prepare_scheduler="prepare_scheduler", gather_for_metrics="gather_for_metrics"),
    *_rows(Feature.ACCELERATE, _SHARDED, "1.16", _ACCELERATOR, "integrations.accelerate.saving",
           get_state_dict="get_state_dict", save_state="save_state", load_state="load_state"),
]

_TUNER, _LORA_LAYER = "peft.tuners.tuners_utils:BaseTuner", "peft.tuners.lora.layer:LoraLayer"
_TUNERS, _LORA_ON_SHARDS = "integrations.peft.tuners", "integrations.peft.tensor_parallel"

_PEFT = [
    # Each tuner has these three methods of its own, which write to the base weight. Tuners that are
    # defined later get them through `BaseTunerLayer.__init_subclass__`.
    *_rows(Feature.MERGING, _WEIGHT, "0.22", "peft.tuners.tuners_utils:BaseTunerLayer", _TUNERS,
           merge="wrap_in_every_tuner", unmerge="wrap_in_every_tuner", installs_itself=True),
    *_rows(Feature.INITIALIZING_ADAPTERS, _WEIGHT, "0.22", _LORA_LAYER, _TUNERS,
           update_layer="wrap_in_every_tuner", installs_itself=True),
    # It copies a frozen module in order to train it.
    *_rows(Feature.MODULES_TO_SAVE, _WEIGHT, "0.22", "peft.utils.other:ModulesToSaveWrapper",
           _TUNERS, update="with_float_copy"),
    # These two refuse what the rows above could not patch.
    *_rows(Feature.MERGING, _WEIGHT, "0.22", _TUNER, _TUNERS, _check_merge_allowed="check_merging"),
    *_rows(Feature.MODULES_TO_SAVE, _WEIGHT, "0.22", _TUNER, _TUNERS,
           inject_adapter="check_adapter"),
    # peft sizes an adapter by its layer's attributes, and has no hook around adding one.
    *_rows(Feature.LORA_ON_SHARDS, _SHARDED, "0.22", _LORA_LAYER, _LORA_ON_SHARDS,
           __init__="init_lora_layer"),
    *_rows(Feature.LORA_ON_SHARDS, _SHARDED, "0.22", _TUNER, _LORA_ON_SHARDS,
           inject_adapter="inject_adapter"),
]

_ENGINE, _BOTH = "deepspeed.runtime.engine:DeepSpeedEngine", "0.18.2 and 0.20.3"
_RUNTIME = "integrations.deepspeed.runtime"
_INJECTION = "integrations.deepspeed.inference.injection"

_DEEPSPEED = [
    # The engine has no hook that sees its model or its loss. It would flatten a model's shards.
    *_rows(Feature.DEEPSPEED_ON_SHARDS, _SHARDED, "0.20.3", _ENGINE,
           "integrations.deepspeed.sharded_models", __init__="init_engine"),
    *_rows(Feature.STEPPING_TABLES, _STEPPING, "0.20.3", _ENGINE,
           "integrations.deepspeed.embedding_tables", __init__="initialize", backward="mark_loss"),
    # Nothing requires this one: an older engine has no such method for a program to call.
    *_rows(Feature.TABLES_WITH_ENGINE_SCALE, _STEPPING, "0.20.3", _ENGINE,
           "integrations.deepspeed.embedding_tables", scale="mark_loss"),
    # What DeepSpeed bound to its own accelerator on import: this table of builders, each module's
    # copy of a builder, the ops that those have loaded, and the memory figures.
    *_rows(Feature.DEEPSPEED_BUILDERS, _BRIDGE, _BOTH, "deepspeed.ops.op_builder.all_ops",
           "integrations.deepspeed.rebinding", ALL_OPS="patch_builders", installs_itself=True),
    *_rows(Feature.DEEPSPEED_MEMORY_LOG, _BRIDGE, _BOTH, "deepspeed.runtime.utils", _RUNTIME,
           torch_memory_reserved="rebind_memory_figure",
           torch_max_memory_reserved="rebind_memory_figure", installs_itself=True),
    # ZeRO refuses an optimizer that this list lacks.
    *_rows(Feature.ZERO_OPTIMIZERS, _BRIDGE, _BOTH, "deepspeed.runtime.zero.utils", _RUNTIME,
           ZERO_SUPPORTED_OPTIMIZERS="add_supported_optimizers", installs_itself=True),
    # An accelerator has no say in these collectives.
    *_rows(Feature.ZERO_PLUS_PLUS, _BRIDGE, _BOTH, "deepspeed.runtime.zero.partition_parameters",
           _RUNTIME, _dist_allgather_fn="flat_all_gather"),
    *_rows(Feature.INFERENCE_ALL_REDUCE, _BRIDGE, _BOTH, "deepspeed.comm.torch:TorchBackend",
           _RUNTIME, inference_all_reduce="all_reduce_in_group"),
    # An injected layer is told nothing of its model's settings.
    *_rows(Feature.KERNEL_INJECTION, _BRIDGE, _BOTH, "deepspeed.module_inject.replace_module",
           _INJECTION, replace_module="replace_layers", policy_to_ds_container="make_container"),
    *_rows(Feature.KERNEL_INJECTION, _BRIDGE, _BOTH, "deepspeed.runtime.hybrid_engine",
           _INJECTION, policy_to_ds_container="make_container"),
]
# fmt: on

PATCHES = [*_TORCH, *_TRANSFORMERS, *_SENTENCE_TRANSFORMERS, *_ACCELERATE, *_PEFT, *_DEEPSPEED]
