"""Splits a model over ranks, in place."""

import functools
import zlib
from typing import Any, NamedTuple, NoReturn

from torch import nn

from .collectives.group import TensorParallelGroup, mesh_of_size
from .collectives.initial_weights import digest_of, require_the_same
from .layers.adapters import without_adapters
from .layers.edits import Edits
from .layers.loss import SplitLoss, require_a_known_loss
from .layers.sequence import Stack
from .planning.experiments.trial import Trial
from .planning.experiments.verification import Verifier
from .planning.plan import make_plan
from .shards.placement import SPLIT, group_of
from .shards.released import SLICES
from .shards.spec import Range, shard_specs_of


class ParallelConfig(NamedTuple):
    """The arguments of `inject_model` and `load_model` that say how."""

    injection_policy: object = None
    tp_size: int = 1
    device_mesh: Any = None
    sequence_parallel: bool = False
    loss_parallel: bool = False

    def __deepcopy__(self, memo: object) -> "ParallelConfig":
        return self  # transformers copies the configuration that carries it

    @property
    def ranks(self) -> int:
        size, mesh = self.tp_size, self.device_mesh
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise ValueError(f"tp_size must be a positive integer, not {size!r}")
        if mesh is None:
            return size
        from torch.distributed.device_mesh import DeviceMesh

        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"device_mesh must be a DeviceMesh, not {type(mesh).__name__}")
        if size not in (1, ranks := _dimension(mesh).size()):
            raise ValueError(f"tp_size is {size}, but device_mesh splits over {ranks} ranks")
        return ranks


def shard_model(model: Any, split: ParallelConfig, *, for_codes: bool = False) -> None:
    """Leaves this rank with plain slices, until `distribute`. One rank only checks the policy."""
    ranks = split.ranks
    if ranks == 1 and split.injection_policy is None:
        return
    if is_tensor_parallel(model):
        raise ValueError("this model is already split over ranks")
    model = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # peft's
    with without_adapters(model):
        trial = Trial(model)
        plan = make_plan(model, split.injection_policy, trial, max(ranks, 2))
        verifier = Verifier(model, plan, max(ranks, 2), for_codes=for_codes)
        if ranks == 1:
            return
        stack = Stack(model, plan, trial, ranks) if split.sequence_parallel else None
        if split.loss_parallel:
            require_a_known_loss(model, plan)
        team = TensorParallelGroup(_mesh(model, split))
        edits = Edits(model, plan, team, for_codes=for_codes)
        require_the_same(digest := _whole_digest(edits, split), team)
        edits.apply()
        if stack:
            stack.attach(team)
        verifier.attach()
        if split.loss_parallel:
            model.loss_function = SplitLoss(model, team)
    options = frozenset(n for n in ("sequence_parallel", "loss_parallel") if getattr(split, n))
    for path, module in model.named_modules():
        if module is model or hasattr(type(module), "main_input_name"):
            about = {"the model": f"{path or type(model).__name__} ({digest:08x})"}
            vars(module)[SPLIT] = team, about, options if module is model else frozenset()
        if hasattr(type(module), name := "_get_static_cache_init_shape"):
            setattr(module, name, _unknown_shape)
    if hasattr(model, name := "resize_token_embeddings"):
        setattr(model, name, functools.partial(_refuse, name))


def is_tensor_parallel(model: nn.Module) -> bool:
    return any(shard_specs_of(module) or SLICES in vars(module) for module in model.modules())


def local_shard_ranges(model: nn.Module) -> dict[str, tuple[int, tuple[Range, ...]]]:
    """For each sliced parameter, under each of its names: a dimension, and the ranges held."""
    team = group_of(model)
    return {
        f"{path}.{name}".lstrip("."): (cut.dim, cut.held[team.rank])
        for path, module in model.named_modules(remove_duplicate=False)
        for name, cut in shard_specs_of(module).items()
    }


def _dimension(mesh: Any) -> Any:
    if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
        raise ValueError(
            f"device_mesh has {mesh.ndim} dimensions, and none is named 'tp': pass the one to "
            "split over, as in mesh['model']"
        )
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in device_mesh")
    return mesh if mesh.ndim == 1 else mesh["tp"]


def _mesh(model: nn.Module, split: ParallelConfig) -> Any:
    if split.device_mesh is not None:
        return _dimension(split.device_mesh)
    devices = (parameter.device.type for parameter in model.parameters())
    return mesh_of_size(split.tp_size, next((name for name in devices if name != "meta"), "cpu"))


def _whole_digest(edits: Edits, split: ParallelConfig) -> int:
    options = repr((split.sequence_parallel, split.loss_parallel))
    return zlib.crc32(options.encode(), digest_of(edits.cuts))


def _unknown_shape() -> None:
    """transformers then gives a static cache the shape of the first keys, which are this rank's."""


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{name} needs the whole model, and this rank holds only its slices")
