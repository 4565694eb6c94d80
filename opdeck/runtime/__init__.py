"""Runs transformers models on the accelerator's graphs: the KV cache and the decoding loop."""

from ._graphs import Graphs as Graphs
from ._guard import foreign_hooks as foreign_hooks
from ._guard import is_plain_inference as is_plain_inference
from ._loop import decode as decode
from ._passes import run_pass as run_pass
from ._stepping import Family as Family

__all__: list[str] = []
from ._guard import is_ours as is_ours
