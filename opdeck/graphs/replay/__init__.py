"""Replays a graph on the CPU in one native call."""
