"""Verifies a user's policy by simulating the ranks in one process."""
