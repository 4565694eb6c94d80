"""Turns what earlier releases pickled into today's objects."""
