"""Captures a function as a graph, improves it and replays it."""
