"""Runs a module's own code to see whether a plan is right."""
