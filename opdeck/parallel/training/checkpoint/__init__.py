"""Checkpoints of a model and its optimizer."""
