"""The sources that `load_model` opens.

To add a file format, add a module here with a subclass of `ModelFile`. It is found automatically.
"""
