"""Fits Accelerate to tensor-parallel models, and to layers whose class has changed."""
