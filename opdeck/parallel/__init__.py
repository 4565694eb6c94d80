"""Tensor parallelism: each rank keeps slices of the layers, and hooks hold the collectives."""

from ._adapters import own_part_of as own_part_of
from ._adapters import whole_features as whole_features
from ._agreement import Call as Call
from ._checkpoint import load_checkpoint, save_checkpoint
from ._clipping import clip_grad_norm_
from ._cuts import take as take
from ._matmul import OneDnnLinear as OneDnnLinear
from ._matmul import speed_up_slices as speed_up_slices
from ._placing import adding_parameters as adding_parameters
from ._placing import as_slices as as_slices
from ._placing import distribute as distribute
from ._placing import team_of as team_of
from ._policy import Policy, register_policy
from ._quantized_shards import local_shard as local_shard
from ._quantized_shards import showing_shards as showing_shards
from ._scope import own_method as own_method
from ._scope import turn as turn
from ._shard import Split as Split
from ._shard import is_split as is_split
from ._shard import local_slices as local_slices
from ._shard import shard_model as shard_model
from ._team import world_mesh as world_mesh
from ._whole import WholeState as WholeState
from ._whole import giving_whole_state as giving_whole_state
from ._whole import taking_whole_state as taking_whole_state
from ._whole import whole_state_dict as whole_state_dict

__all__ = ["Policy", "clip_grad_norm_", "load_checkpoint", "register_policy", "save_checkpoint"]
