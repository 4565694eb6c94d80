"""Notices when the Python that a fast path leaves out has changed."""
