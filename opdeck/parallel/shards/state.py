"""Its definitions are about to move here."""

from opdeck.parallel.shards.placement import group_of as group_of
from opdeck.parallel.shards.spec import shard_specs_of as shard_specs_of
from opdeck.parallel.shards.state_dict import quantized_dim as quantized_dim
