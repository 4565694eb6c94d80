"""One folder for each backend, found by name and imported only when it is considered.

A new folder needs no entry point. Give it the backend's name, and export the class in `__all__`.
"""
