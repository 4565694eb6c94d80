"""The gated activation of Llama-style feed-forward layers."""

from ._builder import ActivationBuilder  # first: it defines the operators
from ._functions import gated_silu

__all__ = ["ActivationBuilder", "gated_silu"]
