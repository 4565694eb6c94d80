"""Finds or makes the device mesh over which a model is sharded."""

import weakref
from typing import TYPE_CHECKING

import torch.distributed as dist

from opdeck.accelerator import init_distributed

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_world_meshes: "weakref.WeakKeyDictionary[object, dict[tuple[int, str], DeviceMesh]]" = (
    weakref.WeakKeyDictionary()
)
_in_use: list["weakref.ref[DeviceMesh]"] = []


def mesh_of_size(size: int, device_type: str) -> "DeviceMesh":
    """This rank's mesh of `size` consecutive ranks. A larger world holds several replicas."""
    return world_mesh(size, device_type)["tp"]


def world_mesh(size: int, device_type: str) -> "DeviceMesh":
    from torch.distributed.device_mesh import init_device_mesh

    init_distributed()
    world = dist.get_world_size()
    if world % size:
        raise ValueError(
            f"tp_size={size} needs {size} ranks or a multiple of that, and there "
            f"{'is 1' if world == 1 else f'are {world}'}: start the program with "
            f"`torchrun --nproc-per-node {size}`"
        )
    known = _world_meshes.setdefault(dist.group.WORLD, {})
    if (key := (size, device_type)) not in known:
        shape = {"dp_replicate": world // size, "tp": size} if size < world else {"tp": size}
        sizes, names = tuple(shape.values()), tuple(shape)
        known[key] = init_device_mesh(device_type, sizes, mesh_dim_names=names)
    return known[key]


def tensor_parallel_dimension(mesh: "DeviceMesh") -> "DeviceMesh":
    if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
        raise ValueError(
            f"device_mesh has {mesh.ndim} dimensions, and none is named 'tp': pass the one to "
            "shard over, as in mesh['model']"
        )
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in device_mesh")
    return mesh if mesh.ndim == 1 else mesh["tp"]


def note_in_use(mesh: "DeviceMesh") -> None:
    others = [ref for ref in _in_use if ref() not in (None, mesh)]
    _in_use[:] = [weakref.ref(mesh), *others]


def is_tensor_parallel_mesh(mesh: "DeviceMesh") -> bool:
    """Whether opdeck has sharded a model over it."""
    return any(ref() == mesh for ref in _in_use)
