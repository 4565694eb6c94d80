"""Makes peft's adapters work on quantized and tensor-parallel models."""

from .factors import LoraFactor

__all__ = ["LoraFactor"]
