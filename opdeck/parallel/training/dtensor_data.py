"""Makes `parameter.data = values` work on a tensor-parallel parameter, as peft and `.to` expect."""

import inspect

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from opdeck._utils.torch_internals import dtensor_spec, local_tensor, new_dtensor, set_dtensor
from opdeck.parallel.ranks.mesh import is_tensor_parallel_mesh

_DATA = inspect.getattr_static(Tensor, "data")


def install_setter(owner: type[DTensor], name: str) -> None:
    setattr(owner, name, property(_DATA.__get__, _set_data))


def _set_data(tensor: DTensor, values: Tensor) -> None:
    if is_tensor_parallel_mesh(tensor.device_mesh):
        values = _placed_like(tensor, values.detach())
        set_dtensor(tensor, values)
    _DATA.__set__(tensor, values)


def _placed_like(tensor: DTensor, values: Tensor) -> DTensor:
    """`values` may be a DTensor, the whole tensor, or this rank's shard."""
    mesh, placements = tensor.device_mesh, tensor.placements
    if values.shape == tensor.shape:
        if isinstance(values, DTensor):
            return values.redistribute(mesh, placements)
        return distribute_tensor(values, mesh, placements, src_data_rank=None)
    if values.shape == local_tensor(tensor).shape and not isinstance(values, DTensor):
        return new_dtensor(values, dtensor_spec(tensor.to(values.dtype)))
    raise ValueError(
        f"a tensor-parallel parameter of shape {list(tensor.shape)} cannot take data of shape "
        f"{list(values.shape)}"
    )
