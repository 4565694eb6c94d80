"""Runs transformers models on the accelerator's graphs: the KV cache and the decoding loop."""

from ._graphs import Graphs as Graphs
from ._guard import Guard as Guard
from ._loop import decode as decode
from ._obstacles import foreign_hooks as foreign_hooks
from ._obstacles import is_ours as is_ours
from ._obstacles import is_plain_inference as is_plain_inference
from ._passes import run_pass as run_pass
from ._stepping import Family as Family
from ._trace import is_foreign as is_foreign
from ._trace import is_library_function as is_library_function
from ._verdict import Recording as Recording
from ._verdict import Verdict as Verdict

__all__: list[str] = []
