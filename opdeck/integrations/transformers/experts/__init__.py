"""Mixture-of-experts layers on quantized weights."""
