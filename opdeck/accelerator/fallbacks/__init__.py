"""Streams, events and a generator for a device that has none of its own, such as the CPU."""
