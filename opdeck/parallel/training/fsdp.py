"""Checks what FSDP is given. `fully_shard` needs nothing else, since it understands DTensors."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn

from opdeck.quantization.weight import QuantizedWeight

from .replicas import refuse_wrapper, require_replicas, tensor_parallel_mesh

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class _MeshInfo(Protocol):
    mesh: "DeviceMesh"


def init_parameter_group(
    original: Callable[..., None],
    group: object,
    params: Sequence[nn.Parameter],
    modules: Sequence[nn.Module],
    mesh_info: _MeshInfo,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Checks a call of `fully_shard`, which programs import by name before it could be patched."""
    mesh = tensor_parallel_mesh(p for module in modules for p in module.parameters())
    if mesh is not None:
        require_replicas("fully_shard", mesh_info.mesh.mesh.flatten().tolist(), mesh)
        if any(isinstance(parameter, QuantizedWeight) for parameter in params):
            raise ValueError("fully_shard cannot take quantized weights: use ignored_params")
    original(group, params, modules, mesh_info, *args, **kwargs)


def init_fsdp1(
    original: Callable[..., None], wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    refuse_wrapper("FullyShardedDataParallel", module)
    original(wrapper, module, *args, **kwargs)
