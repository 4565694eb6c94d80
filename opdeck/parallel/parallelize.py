"""Shards a model over ranks, in place. Start reading the package here.

`shard_model` plans, verifies the plan, creates the process group and shards, in that order. The
subpackages import only from those below them in this table.

training      DDP, FSDP, gradient clipping and checkpoints
sharding      turns a plan into checked edits
runtime       DTensors between calls, and plain shards during them
layers        the column-parallel, row-parallel and other layers, under Megatron-LM's names
agreement     checks that the ranks have the same weights, arguments and loss
planning      decides what to shard
shards        shard specs, a module's state, and what other code sees of a shard
collectives   differentiable collectives
ranks         the process group, with its mesh, lock and random streams
"""

import contextlib
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from .agreement.weights import digest_of, require_the_same
from .extension import EXTENSIONS
from .layers.linear import GatheredColumnParallelLinear
from .planning.modules import UnknownLayout
from .planning.plan import Plan, make_plan
from .planning.tracing.trace import Trace
from .planning.verification.verifier import Verifier
from .ranks.group import TensorParallelGroup
from .ranks.mesh import mesh_of_size, tensor_parallel_dimension
from .runtime.placement import mark_models
from .sharding.edits import Edits
from .sharding.sequence import BlockStack
from .shards.spec import Ranges
from .shards.state import STATE, group_of, layer_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ParallelConfig(NamedTuple):
    """The arguments of `inject_model` and `load_model` that concern tensor parallelism."""

    injection_policy: Mapping[type, object] | None = None
    tp_size: int = 1
    device_mesh: "DeviceMesh | None" = None
    sequence_parallel: bool = False
    loss_parallel: bool = False

    def __deepcopy__(self, memo: object) -> "ParallelConfig":
        return self  # a model's configuration may carry it, and a mesh must not be copied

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
        ranks = tensor_parallel_dimension(mesh).size()
        if size not in (1, ranks):
            raise ValueError(f"tp_size is {size}, but device_mesh has {ranks} ranks")
        return ranks


def shard_model(
    model: nn.Module, config: ParallelConfig, *, for_quantization: bool = False
) -> None:
    """Replaces the model's weights by this rank's shards. With one rank it only verifies.

    The shards are plain tensors, which the caller may quantize or fill before it calls
    `distribute`. With `for_quantization`, their boundaries fall between quantization groups where
    possible.
    """
    ranks = config.ranks
    if ranks == 1 and config.injection_policy is None:
        return
    if group_of(model) is not None:
        raise ValueError("this model is already tensor-parallel")
    for extension in EXTENSIONS:
        model = extension.base_model(model)

    with contextlib.ExitStack() as stack:
        for extension in EXTENSIONS:
            stack.enter_context(extension.without_adapters(model))

        # Work out which layers are columns and rows, and verify that. No other rank takes part.
        trace = Trace(model)
        plan = make_plan(model, config.injection_policy, trace, max(ranks, 2))
        verifier = Verifier(model, plan, max(ranks, 2), for_quantization=for_quantization)
        if ranks == 1:
            return
        blocks = BlockStack(model, plan, trace, ranks) if config.sequence_parallel else None
        head = _head_for_parallel_loss(model, plan) if config.loss_parallel else None

        # Create the process group, and check that all ranks have the same weights and options.
        group = TensorParallelGroup(_mesh(model, config))
        edits = Edits(model, plan, group, for_quantization=for_quantization)
        options = (config.sequence_parallel, config.loss_parallel)
        digest = zlib.crc32(repr(options).encode(), digest_of(edits.specs))
        require_the_same(digest, group)

        # Nothing has changed so far. Shard the weights, and put the collectives around them.
        if blocks is not None:
            blocks.attach(group)  # first, so that a layer's own hooks run inside these
        edits.apply()
        verifier.attach()
        if head is not None:
            _parallelize_loss(model, head, group)
    mark_models(model, group, digest, *options)


def local_shard_ranges(model: nn.Module) -> dict[str, tuple[int, Ranges]]:
    """Maps each name of each sharded parameter to its sharded dimension and this rank's ranges."""
    return {
        f"{path}.{name}".lstrip("."): (spec.dim, spec.held[state.group.rank])
        for path, module in model.named_modules(remove_duplicate=False)
        if (state := STATE.get(module)) is not None
        for name, spec in state.specs.items()
    }


def _mesh(model: nn.Module, config: ParallelConfig) -> "DeviceMesh":
    if config.device_mesh is not None:
        return tensor_parallel_dimension(config.device_mesh)
    devices = (parameter.device.type for parameter in model.parameters())
    return mesh_of_size(config.tp_size, next((name for name in devices if name != "meta"), "cpu"))


def _head_for_parallel_loss(model: nn.Module, plan: Plan) -> nn.Module:
    heads = (extension.language_model_head(model) for extension in EXTENSIONS)
    head = next((head for head in heads if head is not None), None)
    if head is None:
        raise UnknownLayout(
            "loss_parallel needs a causal language model of transformers with its usual loss, "
            f"and {type(model).__name__} has a different one"
        )
    if head not in (*plan.vocabulary, *plan.gathered):
        raise UnknownLayout(
            f"loss_parallel needs a sharded output head, and {type(model).__name__}'s is not"
        )
    return head


def _parallelize_loss(model: nn.Module, head: nn.Module, group: TensorParallelGroup) -> None:
    if isinstance(layer := layer_of(head), GatheredColumnParallelLinear):
        layer.feeds_loss = True
    for extension in EXTENSIONS:
        extension.parallelize_loss(model, group)
