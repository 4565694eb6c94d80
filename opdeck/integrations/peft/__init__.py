"""Makes peft's adapters work on quantized and tensor-parallel models."""
