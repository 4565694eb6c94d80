"""Its definitions are about to move here."""

from opdeck.parallel.shards.scope import Scope as Scope
from opdeck.parallel.shards.scope import own_method as own_method
