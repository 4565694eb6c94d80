"""Records on an `Accelerator` that its model is tensor-parallel, so a replica is one process."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import nn

from opdeck._utils.objects.slots import Slot
from opdeck._utils.patching import Feature, require_feature
from opdeck.parallel.shards.state import group_of

if TYPE_CHECKING:
    from accelerate import Accelerator

_OTHER_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM")


@dataclass(frozen=True)
class Replicas:
    count: int
    tp_size: int  # the number of ranks in each replica
    tp_rank: int  # this rank's index in its replica


REPLICAS: Slot[Replicas] = Slot("_opdeck_replicas")


def note_replicas(accelerator: "Accelerator", model: object) -> None:
    """Does nothing unless `model` is tensor-parallel."""
    if not isinstance(model, nn.Module) or (group := group_of(model)) is None:
        return
    require_feature(Feature.ACCELERATE)
    if accelerator.distributed_type.value in _OTHER_ENGINES or accelerator.parallelism_config:
        raise ValueError(
            "Accelerate cannot add DeepSpeed, its FSDP plugin or a ParallelismConfig to a "
            "tensor-parallel model. For FSDP, call fully_shard on it with the mesh of its replicas"
        )
    if accelerator.num_processes != dist.get_world_size():
        raise ValueError(
            f"Accelerate sees {accelerator.num_processes} of the {dist.get_world_size()} ranks: "
            "on CPUs, pass use_cpu=True to TrainingArguments or cpu=True to Accelerator"
        )
    ranks = group.mesh.mesh.tolist()
    if ranks[0] % group.size or ranks != list(range(ranks[0], ranks[0] + group.size)):
        raise ValueError(f"Accelerate needs a model sharded over consecutive ranks, not {ranks}")
    replicas = Replicas(accelerator.num_processes // group.size, group.size, group.rank)
    if REPLICAS.get(accelerator) not in (None, replicas):
        raise ValueError(
            "an Accelerator's models must all be sharded over the same number of ranks"
        )
    REPLICAS.set(accelerator, replicas)
