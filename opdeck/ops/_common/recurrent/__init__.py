"""Shared by the recurrent ops, which update a state in place from token to token."""
