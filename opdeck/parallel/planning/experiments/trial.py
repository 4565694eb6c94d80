"""Its definitions have moved."""

from opdeck.parallel.planning.tracing.trace import TOKENS as TOKENS
from opdeck.parallel.planning.tracing.trace import Trace
from opdeck.parallel.planning.tracing.trace import experiment as experiment

Trial = Trace
