"""Its definitions are about to move here."""

from opdeck.parallel.collectives.group import TensorParallelGroup as TensorParallelGroup
