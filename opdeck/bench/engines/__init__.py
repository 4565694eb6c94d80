"""Races quantized models against the inference engines: one module for each kind of work.

An engine that is not installed is left out, with a note.
"""
