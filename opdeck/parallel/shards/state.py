"""All the state that tensor parallelism keeps on a module, in one attribute."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, TypedDict

from torch import Tensor, nn

from opdeck._utils.objects.slots import Slot
from opdeck.nn.layers import quantized_weights, was_transposed
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.ranks.group import TensorParallelGroup

from .gathered_weight import WholeWeight
from .partial_use import PartialUse
from .spec import ShardSpec

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Layer(Protocol):
    """What shards need to know of the classes in `layers`."""

    is_standalone: bool  # its inputs and outputs are unsharded, so other code may read its weight

    def follow(self, module: nn.Module, spec: ShardSpec) -> None:
        """Updates the layer for a weight that is now stored as `spec` says."""


@dataclass(frozen=True)
class ModelInfo(TensorParallelPart, kind="model"):
    label: str  # distinguishes the model from others on the same ranks
    sequence_parallel: bool = False
    loss_parallel: bool = False

    def _arguments(self) -> tuple[object, ...]:
        return self.label, self.sequence_parallel, self.loss_parallel


@dataclass(eq=False)
class CallState:
    """The state of a running call, on a module that has a scope. It is never copied or pickled."""

    thread: int | None = None  # the thread whose enclosing call has swapped the parameters
    originals: dict[str, Tensor] = field(default_factory=dict)  # its DTensors, during that call
    shards: dict[str, Tensor] = field(default_factory=dict)  # swapped in for its own `forward`
    # These outlive a call, since a recorded graph identifies a weight by its id.
    wholes: dict[str, WholeWeight] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ModuleState(TensorParallelPart, kind="module"):
    group: TensorParallelGroup
    specs: Mapping[str, ShardSpec] = field(default_factory=dict)  # of its sharded parameters
    partial_uses: Mapping[str, PartialUse] = field(default_factory=dict)  # of replicated ones
    layer: Layer | None = None
    model: ModelInfo | None = None  # on the root, and on the models in it
    # The paths of the modules whose shards its `forward` reads, or None while it has no scope.
    shard_paths: tuple[str, ...] | None = None
    call: CallState = field(default_factory=CallState)

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.specs, self.partial_uses, self.layer, self.model, self.shard_paths


class _Changes(TypedDict, total=False):
    specs: Mapping[str, ShardSpec]
    partial_uses: Mapping[str, PartialUse]
    layer: Layer
    model: ModelInfo
    shard_paths: tuple[str, ...] | None
    call: CallState


STATE = Slot[ModuleState]("_opdeck_parallel")


def update_state(
    module: nn.Module, group: TensorParallelGroup, **changes: "Unpack[_Changes]"
) -> None:
    STATE.set(module, replace(STATE.get(module) or ModuleState(group), **changes))


def group_of(model: nn.Module) -> TensorParallelGroup | None:
    """The group of the model's first tensor-parallel module, or None if it is not sharded."""
    for module in model.modules():
        if (state := STATE.get(module)) is not None:
            return state.group
    return None


def layer_of(module: nn.Module) -> Layer | None:
    return None if (state := STATE.get(module)) is None else state.layer


def is_standalone(module: nn.Module) -> bool:
    return (layer := layer_of(module)) is not None and layer.is_standalone


def shard_specs_of(module: nn.Module) -> Mapping[str, ShardSpec]:
    return {} if (state := STATE.get(module)) is None else state.specs


def set_shard_spec(
    module: nn.Module, name: str, spec: ShardSpec, group: TensorParallelGroup
) -> None:
    update_state(module, group, specs={**shard_specs_of(module), name: spec})


def partial_uses_of(module: nn.Module) -> Mapping[str, PartialUse]:
    return {} if (state := STATE.get(module)) is None else state.partial_uses


def set_partial_use(
    module: nn.Module, name: str, use: PartialUse | None, group: TensorParallelGroup
) -> None:
    others = {key: other for key, other in partial_uses_of(module).items() if key != name}
    update_state(module, group, partial_uses=others if use is None else {**others, name: use})


def quantized_dim(module: nn.Module, spec: ShardSpec) -> int:
    """The sharded dimension of a quantized weight, which is [out, in] even in a `Conv1D`."""
    is_stack = any(weight.dim() > 2 for weight in quantized_weights(module).values())
    return 1 - spec.dim if was_transposed(module) and not is_stack else spec.dim
