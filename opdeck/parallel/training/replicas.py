"""Data parallelism may only combine ranks that hold the same shards: one from each replica."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor, nn

from opdeck._utils.tensors import is_dtensor
from opdeck.parallel.ranks.mesh import is_tensor_parallel_mesh

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def tensor_parallel_mesh(parameters: Iterable[Tensor]) -> "DeviceMesh | None":
    """The mesh over which opdeck has sharded them. Other libraries' DTensors do not count."""
    for parameter in parameters:
        if is_dtensor(parameter) and is_tensor_parallel_mesh(parameter.device_mesh):
            return parameter.device_mesh
    return None


def require_replicas(wrapper: str, ranks: Iterable[int], mesh: "DeviceMesh") -> None:
    if len(both := set(ranks) & set(mesh.mesh.tolist())) > 1:
        raise ValueError(
            f"{wrapper} would average ranks {sorted(both)}, which hold different shards of this "
            "model. Give it one rank of each replica, such as mesh['dp'] or its get_group()"
        )


def refuse_wrapper(wrapper: str, model: nn.Module) -> None:
    """Rejects a wrapper that would flatten the parameters, or broadcast one rank's to all."""
    if tensor_parallel_mesh(model.parameters()) is not None:
        raise ValueError(
            f"{wrapper} would corrupt a tensor-parallel model's shards. Use fully_shard or "
            "DistributedDataParallel over the model's replicas"
        )
