"""Continuous batching: requests join and leave between a model's steps."""
