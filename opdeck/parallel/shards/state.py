"""Its definitions are about to move here."""

from .placement import group_of as group_of
from .spec import shard_specs_of as shard_specs_of
from .state_dict import quantized_dim as quantized_dim
