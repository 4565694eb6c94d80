"""Holds a user's policy to the module's own code, in one process."""
