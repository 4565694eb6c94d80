"""Runs meta copies of a model and of its modules, to see how they compute."""
