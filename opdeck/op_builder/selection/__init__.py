"""Finds builders, chooses each operator's kernel, and checks it before it is trusted."""
