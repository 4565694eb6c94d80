"""Moved to operators.py."""

from .operators import planar_experts, planar_linear, planar_linears, planar_rows

__all__ = ["planar_experts", "planar_linear", "planar_linears", "planar_rows"]
