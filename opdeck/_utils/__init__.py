"""Helpers for every layer."""
