"""Its definitions are about to move here."""

from opdeck.parallel.collectives.randomness import checksum as checksum
