"""Reads what earlier releases stored, and nothing else."""
