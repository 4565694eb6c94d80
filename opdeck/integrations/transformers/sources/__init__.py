"""What `load_model` opens. Each `ModelFile` in a module here adds a file format."""
