"""The patches for embedding tables."""

from opdeck._utils.patching import Need, Patch

_INTEROP = "opdeck.embeddings.training.interop"
_DEEPSPEED = "opdeck.integrations.deepspeed.embedding_tables"
_STEPPING = "Training embedding tables with an optimizer of their own"
_DISTRIBUTED_STATE = "A distributed state dict of embedding tables"

PATCHES = [
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "torch.autograd:_engine_run_backward",
        f"{_INTEROP}.engine:wrap_engine_entry",
        "2.13",
        installs_itself=True,
    ),
    Patch(  # torch's tracer restores the first name from this one
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "torch.autograd.graph:_engine_run_backward",
        f"{_INTEROP}.engine:wrap_engine_entry",
        "2.13",
        installs_itself=True,
    ),
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "torch.amp:GradScaler.scale",
        f"{_INTEROP}.loss_scaling:scale",
        "2.13",
    ),
    Patch(
        "Training embedding tables beside ShardedGradScaler",
        (Need.SELF_STEPPING_TABLES,),
        "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale",
        f"{_INTEROP}.loss_scaling:scale",
        "2.13",
    ),
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "torch.optim:Optimizer.add_param_group",
        f"{_INTEROP}.optimizers:add_param_group",
        "2.13",
    ),
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "torch.nn.parallel:DistributedDataParallel.__init__",
        f"{_INTEROP}.ddp:initialize",
        "2.13",
    ),
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "torch.nn.parallel:DistributedDataParallel.__setstate__",
        f"{_INTEROP}.ddp:set_state",
        "2.13",
    ),
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "deepspeed.runtime.engine:DeepSpeedEngine.__init__",
        f"{_DEEPSPEED}:initialize",
        "0.20.3",
    ),
    Patch(
        _STEPPING,
        (Need.SELF_STEPPING_TABLES,),
        "deepspeed.runtime.engine:DeepSpeedEngine.backward",
        f"{_DEEPSPEED}:mark_loss",
        "0.20.3",
    ),
    Patch(  # nothing requires it: an older engine has no such method for a program to call
        "Training embedding tables beside DeepSpeedEngine.scale",
        (Need.SELF_STEPPING_TABLES,),
        "deepspeed.runtime.engine:DeepSpeedEngine.scale",
        f"{_DEEPSPEED}:mark_loss",
        "0.20.3",
    ),
    Patch(
        _DISTRIBUTED_STATE,
        (Need.TRAINABLE_TABLES,),
        "torch.distributed.checkpoint.state_dict:_gather_state_dict",
        f"{_INTEROP}.distributed_state:gather_state_dict",
        "2.13",
    ),
    Patch(
        _DISTRIBUTED_STATE,
        (Need.TRAINABLE_TABLES,),
        "torch.distributed.checkpoint.state_dict:_load_model_state_dict",
        f"{_INTEROP}.distributed_state:load_model_state_dict",
        "2.13",
    ),
]
