"""Its definitions have moved."""

from opdeck.parallel.planning.tracing.harness import Harness
from opdeck.parallel.planning.tracing.harness import assert_same as assert_same
from opdeck.parallel.planning.tracing.harness import first_tensor as first_tensor

Rig = Harness
