"""Quantized tables for inference."""
