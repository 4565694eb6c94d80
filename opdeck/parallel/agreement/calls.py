"""Its definitions are about to move here."""

from opdeck.parallel.collectives.agreement import Call as Call
from opdeck.parallel.shards.scope import holding_lock as holding_lock
