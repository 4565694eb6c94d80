"""Wraps what would harm a split model in silence. Other models and DTensors pass as they did.

None of these has an extension point.
"""

import functools
import importlib
import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opdeck._utils.import_hook import when_imported
from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import (
    dtensor_spec,
    fsdp_group_class,
    local_tensor,
    new_dtensor,
    set_dtensor,
)
from opdeck.quantization.weight import QuantizedWeight

from .replicas import average_over_copies

_meshes: list["weakref.ref[Any]"] = []
# By module, class and argument. Each gives all ranks one rank's parameters, or flattens them.
_REFUSED = (
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "model"),
)


def guard(mesh: Any) -> None:
    _meshes[:] = [weakref.ref(mesh), *(ref for ref in _meshes if ref() not in (None, mesh))]
    _install()


@functools.cache
def _install() -> None:
    from torch.distributed.tensor import DTensor

    DTensor.data = property(Tensor.data.__get__, _set_data)  # type: ignore[assignment, attr-defined]
    ddp: Any = nn.parallel.DistributedDataParallel
    ddp.__init__ = _ddp(ddp.__init__)
    when_imported("torch.distributed.fsdp", _check_fully_shard)
    for module, name, argument in _REFUSED:
        when_imported(module, functools.partial(_refuse_in, module, name, argument))


def _mesh_of(tensors: Any) -> Any:
    """The first of our meshes that one of them is on."""
    ours = [ref() for ref in _meshes]
    return next((t.device_mesh for t in tensors if is_dtensor(t) and t.device_mesh in ours), None)


def _set_data(tensor: Any, values: Any) -> None:
    """DTensor would take on the new dtype, and keep its old values."""
    if _mesh_of([tensor]) is not None:
        from torch.distributed.tensor import distribute_tensor

        where = tensor.device_mesh, tensor.placements
        if values.shape == tensor.shape and is_dtensor(values):
            values = values.detach().redistribute(*where)
        elif values.shape == tensor.shape:
            values = distribute_tensor(values.detach(), *where, src_data_rank=None)
        elif values.shape == local_tensor(tensor).shape and not is_dtensor(values):
            values = new_dtensor(values.detach(), dtensor_spec(tensor.to(values.dtype)))
        else:
            raise ValueError(
                f"a split parameter of shape {list(tensor.shape)} cannot take data of shape "
                f"{list(values.shape)}"
            )
        set_dtensor(tensor, values)
    Tensor.data.__set__(tensor, values)  # type: ignore[attr-defined]


def _ddp(stock: Any) -> Any:
    @functools.wraps(stock)
    def initialize(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if (mesh := _mesh_of(module.parameters())) is None:
            return stock(self, module, *args, **kwargs)
        given = inspect.signature(stock).bind(self, module, *args, **kwargs).arguments
        group, copies = given.get("process_group"), given.get("device_mesh")
        group = copies.get_group() if copies is not None else group or dist.group.WORLD
        _require_copies("DistributedDataParallel", dist.get_process_group_ranks(group), mesh)
        # Its own reducer takes no DTensor, so that is given a parameter which nothing uses.
        unused = nn.ParameterList([torch.zeros(1, device=next(module.parameters()).device)])
        stock(self, unused, *args, **kwargs)
        self.module = module
        average_over_copies(self, group, starts_alike=given.get("init_sync", True))

    return initialize


def _check_fully_shard() -> None:
    kind = fsdp_group_class()
    stock = kind.__init__

    @functools.wraps(stock)
    def initialize(
        self: Any, params: Any, modules: Any, about: Any, *args: Any, **kwargs: Any
    ) -> None:
        if (mesh := _mesh_of(p for module in modules for p in module.parameters())) is not None:
            _require_copies("fully_shard", about.mesh.mesh.flatten().tolist(), mesh)
            if any(isinstance(parameter, QuantizedWeight) for parameter in params):
                raise ValueError("fully_shard cannot take quantized weights: use ignored_params")
        stock(self, params, modules, about, *args, **kwargs)

    kind.__init__ = initialize


def _require_copies(wrapper: str, ranks: list[int], mesh: Any) -> None:
    if len(both := set(ranks) & set(mesh.mesh.tolist())) > 1:
        raise ValueError(
            f"{wrapper} would average ranks {sorted(both)}, which hold different slices of this "
            "model. Give it the ranks of the model's copies, such as mesh['dp'] or its get_group()"
        )


def _refuse_in(module: str, name: str, argument: str) -> None:
    kind = getattr(importlib.import_module(module), name)
    stock = kind.__init__

    @functools.wraps(stock)
    def initialize(*args: Any, **kwargs: Any) -> None:
        model = inspect.signature(stock).bind_partial(*args, **kwargs).arguments.get(argument)
        if isinstance(model, nn.Module) and _mesh_of(model.parameters()) is not None:
            raise ValueError(
                f"{name} would corrupt a split model's slices. Use fully_shard or "
                "DistributedDataParallel over the model's copies"
            )
        stock(*args, **kwargs)

    kind.__init__ = initialize
