"""The patches for training tensor-parallel and quantized models."""

from opdeck._utils.patching import Need, Patch

DDP = "DistributedDataParallel over a tensor-parallel model"
FSDP = "FSDP over a tensor-parallel model"
DATA = "assigning to the data of a tensor-parallel parameter"
DEEPSPEED = "refusing a tensor-parallel model in DeepSpeed"
ACCELERATE = "Accelerate with a tensor-parallel model"
TRAINER = "Trainer with a tensor-parallel model"
TRAINABLE = "Trainer with a quantized model"

_SHARDED, _QUANTIZED = (Need.TENSOR_PARALLEL_MODEL,), (Need.QUANTIZED_WEIGHT,)
_TORCH, _TRANSFORMERS = "2.13", "5.27"
_TRAINING = "opdeck.parallel.training"
_ON_TRAINER = "opdeck.integrations.transformers.training"

PATCHES = [
    # DDP's reducer takes no DTensor.
    Patch(
        DDP,
        _SHARDED,
        "torch.nn.parallel.distributed:DistributedDataParallel.__init__",
        f"{_TRAINING}.ddp:init_ddp",
        _TORCH,
    ),
    # These would mix different shards in silence.
    Patch(
        FSDP,
        _SHARDED,
        "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.__init__",
        f"{_TRAINING}.fsdp:init_parameter_group",
        _TORCH,
    ),
    Patch(
        FSDP,
        _SHARDED,
        "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.__init__",
        f"{_TRAINING}.fsdp:init_fsdp1",
        _TORCH,
    ),
    Patch(
        DEEPSPEED,
        _SHARDED,
        "deepspeed.runtime.engine:DeepSpeedEngine.__init__",
        "opdeck.integrations.deepspeed.sharded_models:init_engine",
        "0.20.3",
    ),
    # DTensor's own setter takes on the new dtype, and keeps the old values.
    Patch(
        DATA,
        _SHARDED,
        "torch.distributed.tensor:DTensor.data",
        f"{_TRAINING}.dtensor_data:install_setter",
        _TORCH,
        installs_itself=True,
    ),
    # Accelerate's own tensor parallelism must be configured before the model exists.
    *(
        Patch(
            ACCELERATE,
            _SHARDED,
            f"accelerate.accelerator:Accelerator.{method}",
            f"opdeck.integrations.accelerate.{module}:{method}",
            "1.16",
        )
        for module, methods in {
            "preparing": (
                "prepare",
                "prepare_model",
                "prepare_data_loader",
                "prepare_optimizer",
                "prepare_scheduler",
                "gather_for_metrics",
            ),
            "saving": ("get_state_dict", "save_state", "load_state"),
        }.items()
        for method in methods
    ),
    # Trainer has no callback before it makes its loaders, nor one in which all ranks save.
    *(
        Patch(
            TRAINER,
            _SHARDED,
            f"transformers.trainer:Trainer.{method}",
            f"{_ON_TRAINER}.tensor_parallel:{replacement}",
            _TRANSFORMERS,
        )
        for method, replacement in {
            "create_accelerator_and_postprocess": "create_accelerator",
            "train": "run_loop",
            "evaluate": "run_loop",
            "predict": "run_loop",
            "get_tp_size": "get_tp_size",
            "save_model": "save_model",
            "_save_optimizer_and_scheduler": "save_optimizer",
        }.items()
    ),
    # Trainer's own check sees only what `from_pretrained` returned, and knows no new head.
    *(
        Patch(
            TRAINABLE,
            _QUANTIZED,
            f"transformers.trainer:Trainer.{method}",
            f"{_ON_TRAINER}.trainable:{replacement}",
            _TRANSFORMERS,
        )
        for method, replacement in {"__init__": "init_trainer", "train": "train"}.items()
    ),
]
