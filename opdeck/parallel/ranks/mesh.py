"""Its definitions are about to move here."""

from opdeck.parallel.collectives.group import is_tensor_parallel_mesh as is_tensor_parallel_mesh
from opdeck.parallel.collectives.group import world_mesh as world_mesh
