"""Helpers that copy, or attach things to, objects that a user or another library owns."""
