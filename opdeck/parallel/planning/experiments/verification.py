"""Its definitions have moved."""

from opdeck.parallel.planning.verification.verifier import Verifier as Verifier
