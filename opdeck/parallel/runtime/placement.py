"""Its definitions are about to move here."""

from opdeck.parallel.shards.placement import adding_parameters as adding_parameters
from opdeck.parallel.shards.placement import as_local_shards as as_local_shards
from opdeck.parallel.shards.placement import distribute as distribute
